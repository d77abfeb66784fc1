// Renders an `Inspection` in the Look inside view: illegal moves, the believed board, and a mistake from `eval`.

import { buildArrow } from "./board.js";
import { createElement, formatProbability, getElement, setShare } from "./dom.js";

const ARROW_COUNT = 3;
const LOG_SCALE_DECADES = 5;

/** Map a probability to a height from 0, at 0.001% or less, to 1. */
export function convertToLogScale(probability) {
  return Math.max(0, 1 + Math.log10(probability) / LOG_SCALE_DECADES);
}

/** `inspection` and `mistake` may each be null. */
export function buildIllegalArrows(inspection, mistake) {
  const moves = (inspection?.illegal_moves ?? []).filter((move) => move.uci);
  const arrows = moves.map((move) => buildArrow(move.uci, "illegal", 0.7 * convertToLogScale(move.probability)));
  if (mistake?.move) arrows.unshift(buildArrow(mistake.move, "mistake", 1));
  const findFirstIndex = ({ orig, dest }) => arrows.findIndex((arrow) => arrow.orig === orig && arrow.dest === dest);
  return arrows.filter((arrow, index) => index === findFirstIndex(arrow)).slice(0, ARROW_COUNT);
}

function describeFirstTry(firstTry) {
  if (!firstTry) return "";
  const verdict = firstTry.mistake_class ? `illegal: ${firstTry.mistake_class}` : "legal";
  return `In the arena it would try ${firstTry.label}, which is ${verdict}.`;
}

export function renderIllegalMoves(inspection) {
  const rows = (inspection?.illegal_moves ?? []).map((move) => {
    const reason = createElement("span", { class: "note" }, move.mistake_class);
    const probability = createElement("span", {}, formatProbability(move.probability));
    const row = createElement("div", { class: "row" }, createElement("b", {}, move.label), reason, probability);
    return setShare(
      row,
      move.probability / Math.max(inspection.illegal_probability, move.probability, Number.MIN_VALUE),
    );
  });
  getElement("illegal-moves").replaceChildren(...rows);
  getElement("illegal-probability").textContent = inspection ? formatProbability(inspection.illegal_probability) : "";
  getElement("first-try").textContent = describeFirstTry(inspection?.first_try);
}

function describeSquare({ square, believed_piece: believedPiece, true_piece: truePiece, confidence }) {
  const belief = `${square}: ${believedPiece} (${formatProbability(confidence)})`;
  return believedPiece === truePiece ? `${belief}, right but uncertain` : `${belief}, really ${truePiece}`;
}

/** `belief` is null if it is unknown, which clears `board`. */
export function renderBelief(board, belief, orientation) {
  const squares = belief?.flagged_squares ?? [];
  const isMismatch = (square) => square.believed_piece !== square.true_piece;
  const squareClasses = new Map(
    squares.map((square) => [square.square, isMismatch(square) ? "mismatch" : "uncertain"]),
  );
  board.showPlacement(belief?.board_fen ?? "8/8/8/8/8/8/8/8", orientation, squareClasses);
  getElement("belief-summary").textContent = belief
    ? `${64 - squares.filter(isMismatch).length} of 64 squares right`
    : "";
  getElement("belief-errors").replaceChildren(
    ...squares.map((square) => createElement("li", {}, describeSquare(square))),
  );
  getElement("probe-accuracy").textContent = belief
    ? `A probe reads this board from the model's memory. It gets ${(100 * belief.probe_accuracy).toFixed(2)}% of squares right in random games.`
    : "";
}

export function renderMistake(mistake, modelName) {
  const card = getElement("mistake");
  card.hidden = !mistake;
  if (!mistake) return;
  const source = `${mistake.model} wrote “${mistake.text}” at attempt ${mistake.attempt}, in the suite ${mistake.suite}.`;
  const warning =
    mistake.model === modelName ? "" : `This page runs ${modelName}, so the figures below are that model's.`;
  card.replaceChildren(
    createElement("h2", {}, `Mistake: ${mistake.move ?? "no move"}`, createElement("span", {}, mistake.mistake_class)),
    createElement("p", { class: "note" }, source),
    createElement("p", { class: "note" }, warning),
  );
}
