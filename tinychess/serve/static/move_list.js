// The numbered list of a game's moves.

import { createElement, replaceKeepingFocus } from "./dom.js";
import { getMoveNumber, getTurn } from "./position.js";

/** `createCell(ply)` returns the element for the move that leads to `positions[ply]`. */
export function renderMoveList(list, positions, currentPly, createCell) {
  const rows = [];
  for (let ply = 1; ply < positions.length; ply++) {
    const isWhiteMove = getTurn(positions[ply - 1]) === "white";
    if (isWhiteMove || ply === 1) {
      rows.push(createElement("li", {}, createElement("span", {}, `${getMoveNumber(positions[ply - 1])}.`)));
      if (!isWhiteMove) rows[0].append(createElement("span", {}, "…"));
    }
    const cell = createCell(ply);
    if (ply === currentPly) cell.setAttribute("aria-current", "step");
    rows.at(-1).append(cell);
  }
  replaceKeepingFocus(list, rows, "[aria-current]");
  const currentCell = list.querySelector("[aria-current]");
  list.scrollTop = currentCell ? currentCell.offsetTop - (list.clientHeight - currentCell.offsetHeight) / 2 : 0;
}
