// Reads the server's `Position` records. The rules of chess are all on the server.

const PIECE_VALUES = { p: 1, n: 3, b: 3, r: 5, q: 9 };

export function getTurn(position) {
  return position.fen.split(" ")[1] === "w" ? "white" : "black";
}

export function getOppositeColor(color) {
  return color === "white" ? "black" : "white";
}

export function getMoveNumber(position) {
  return Number(position.fen.split(" ")[5]);
}

/** The material of `color` minus its opponent's, in pawns. */
export function computeMaterialLead(position, color) {
  let whiteLead = 0;
  for (const symbol of position.fen.split(" ")[0]) {
    whiteLead += (PIECE_VALUES[symbol.toLowerCase()] ?? 0) * (symbol in PIECE_VALUES ? -1 : 1);
  }
  return color === "white" ? whiteLead : -whiteLead;
}

export function isPositionList(positions) {
  const isPosition = (position) => typeof position.fen === "string" && Array.isArray(position.legal_moves);
  return positions.length > 0 && positions.every(isPosition);
}
