// Renders an `Analysis` in the Analyse view: top moves, the value, and the choice by rating.

import { buildArrow } from "./board.js";
import { createElement, formatProbability, getElement, replaceKeepingFocus, setShare } from "./dom.js";

const ROW_COUNT = 5;
const MIN_ARROW_WEIGHT = 0.1; // a move's probability over the likeliest move's

export function buildTopMoveArrows({ moves }) {
  return moves.slice(0, ROW_COUNT).flatMap((move, index) => {
    const weight = move.probability / moves[0].probability;
    return weight < MIN_ARROW_WEIGHT ? [] : [buildArrow(move.uci, index ? "legal" : "best", weight)];
  });
}

/** `nextPosition` follows in the game, or is undefined at its end. */
export function renderTopMoves(moves, nextPosition, playMove) {
  const rows = moves.slice(0, ROW_COUNT).map((move) => {
    const probability = createElement("span", {}, formatProbability(move.probability));
    const row = createElement("button", { class: "row" }, createElement("b", {}, move.san), probability);
    row.addEventListener("click", () => playMove(move.uci));
    return setShare(row, move.probability);
  });
  replaceKeepingFocus(getElement("top-moves"), rows, "button");
  const index = moves.findIndex((move) => move.uci === nextPosition?.uci);
  getElement("played-move").textContent =
    index < 0
      ? ""
      : `Played next: ${moves[index].san}, choice ${index + 1} of ${moves.length}, at ${formatProbability(moves[index].probability)}.`;
}

/** `whiteScore` is null if it is unknown. */
export function renderValue(whiteScore) {
  const percent = Math.round(100 * (whiteScore ?? 0.5));
  setShare(getElement("value-bar"), whiteScore ?? 0.5).setAttribute("aria-valuenow", percent);
  getElement("value-text").textContent = whiteScore === null ? "" : `Value: ${percent}% for White`;
}

export function renderRatingTable(ratings, moves) {
  const createHeading = (scope, text) => createElement("th", { scope }, text);
  const createCell = (probability) =>
    setShare(createElement("td", {}, `${Math.round(100 * probability)}%`), probability);
  const headings = ["Move", ...ratings].map((text) => createHeading("col", text));
  const rows = moves.map((move) =>
    createElement("tr", {}, createHeading("row", move.san), ...move.probabilities.map(createCell)),
  );
  getElement("rating-table").replaceChildren(...(rows.length ? [createElement("tr", {}, ...headings), ...rows] : []));
}
