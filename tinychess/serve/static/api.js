// Requests to the server. tinychess/serve/messages.py defines their fields.

async function fetchJson(endpoint, options) {
  let response;
  try {
    response = await fetch(`api/${endpoint}`, options);
  } catch {
    throw new Error("The server does not respond. Run tinychess serve again: your game is kept.");
  }
  const content = await response.json().catch(() => ({ error: `The server responded with HTTP ${response.status}.` }));
  if (content.error) throw new Error(content.error);
  return content;
}

export function fetchModel() {
  return fetchJson("model");
}

export function postJson(endpoint, content) {
  const headers = { "Content-Type": "application/json" };
  return fetchJson(endpoint, { method: "POST", headers, body: JSON.stringify(content) });
}

export function postBlob(endpoint, blob) {
  return fetchJson(endpoint, { method: "POST", body: blob });
}

/** The `Line` that leads to the last of `positions`. */
export function buildLine(positions) {
  return { start_fen: positions[0].fen, moves: positions.slice(1).map((position) => position.uci) };
}
