// A chessground board that displays the server's positions.

import { Chessground } from "./vendor/chessground/chessground.min.js";
import { getElement, promptChoice, reportErrors } from "./dom.js";
import { getTurn } from "./position.js";

const BRUSHES = {
  best: { key: "best", color: "#1c5aa6", opacity: 0.95, lineWidth: 10 },
  legal: { key: "legal", color: "#1c5aa6", opacity: 0.6, lineWidth: 10 },
  illegal: { key: "illegal", color: "#cf2020", opacity: 0.7, lineWidth: 10 },
  mistake: { key: "mistake", color: "#a80f0f", opacity: 1, lineWidth: 10 },
};

function splitMove(uci) {
  return [uci.slice(0, 2), uci.slice(2, 4)];
}

function groupDestinations(legalMoves) {
  const destinations = new Map();
  for (const [source, target] of legalMoves.map(splitMove)) {
    destinations.set(source, [...(destinations.get(source) ?? []), target]);
  }
  return destinations;
}

function promptPromotion(color) {
  const dialog = getElement("promotion-dialog");
  for (const piece of dialog.querySelectorAll("piece")) {
    piece.classList.remove("white", "black");
    piece.classList.add(color);
  }
  return promptChoice(dialog);
}

/** An arrow whose width grows with `weight`, from 0 to 1. A move from a square to itself is a circle. */
export function buildArrow(uci, brush, weight) {
  const [source, target] = splitMove(uci);
  const modifiers = { lineWidth: Math.round(4 + 10 * weight) };
  return { orig: source, dest: source === target ? undefined : target, brush, modifiers };
}

export class Board {
  /** `playMove` is an async function of a UCI move. Without it, the board only displays. */
  constructor(id, playMove = null) {
    this.element = getElement(id);
    this.playMove = playMove;
    this.ground = Chessground(this.element, {
      viewOnly: !playMove,
      animation: { enabled: !matchMedia("(prefers-reduced-motion)").matches, duration: 180 },
      premovable: { enabled: false },
      drawable: { enabled: false, brushes: BRUSHES },
      movable: { free: false, events: { after: reportErrors((source, target) => this.submitMove(source, target)) } },
    });
    // chessground caches the board's offset, which changes without a resize when the layout around it does.
    for (const type of ["mousedown", "touchstart"]) {
      this.element.addEventListener(type, () => this.ground.state.dom.bounds.clear(), { capture: true, passive: true });
    }
  }

  async submitMove(source, target) {
    try {
      const isPromotion = this.position.legal_moves.includes(`${source}${target}q`);
      const suffix = isPromotion ? await promptPromotion(getTurn(this.position)) : "";
      if (suffix || !isPromotion) await this.playMove(source + target + suffix);
    } finally {
      this.renderPosition(); // undoes the drop if the move was cancelled or refused
    }
  }

  showPosition(position, orientation, isMovable) {
    Object.assign(this, { position, orientation, isMovable });
    this.renderPosition();
  }

  renderPosition() {
    const { position, orientation, isMovable } = this;
    const turn = getTurn(position);
    this.element.setAttribute("aria-label", `Chess board: ${position.fen}`);
    this.ground.set({
      fen: position.fen,
      orientation,
      turnColor: turn,
      check: position.is_check,
      lastMove: position.uci ? splitMove(position.uci) : undefined,
      movable: { color: isMovable ? turn : undefined, dests: groupDestinations(position.legal_moves) },
    });
  }

  /** `squareClasses` maps square names to CSS classes. */
  showPlacement(boardFen, orientation, squareClasses) {
    this.element.setAttribute("aria-label", `Chess board: ${boardFen}`);
    this.ground.set({ fen: boardFen, orientation, highlight: { custom: squareClasses } });
  }

  showArrows(arrows) {
    this.ground.setAutoShapes(arrows);
  }

  /** Call this when the board becomes visible: chessground cannot lay out a hidden one. */
  redrawBoard() {
    this.ground.redrawAll();
  }
}
