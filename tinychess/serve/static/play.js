// The Play view. The game is in localStorage, and all tabs share it.

import { buildLine, postJson } from "./api.js";
import { Board } from "./board.js";
import {
  createElement,
  getElement,
  handleClick,
  handleMoveForm,
  promptChoice,
  reportErrors,
  showMessage,
} from "./dom.js";
import { renderMoveList } from "./move_list.js";
import { computeMaterialLead, getOppositeColor, getTurn, isPositionList } from "./position.js";
import { StoredRecord } from "./storage.js";

// A game is immutable: {positions, firstPly, userColor, hasResigned}. Plies up to `firstPly` cannot be taken back.
const gameRecord = new StoredRecord(
  "localStorage",
  "game",
  (game) =>
    isPositionList(game.positions) && game.firstPly in game.positions && ["white", "black"].includes(game.userColor),
);
const levelRecord = new StoredRecord("localStorage", "level", (level) => typeof level === "string");

function createGame(positions, userColor) {
  return { positions, firstPly: positions.length - 1, userColor, hasResigned: false };
}

function isGameOver(game) {
  return game.hasResigned || game.positions.at(-1).outcome !== null;
}

function isTurnOf(game, color) {
  return !isGameOver(game) && getTurn(game.positions.at(-1)) === color;
}

/** The ply before the user's last move, or -1 if the user has not moved. */
function findTakeBackPly({ positions, firstPly, userColor }) {
  const isUserPly = (position, ply) => ply >= firstPly && getTurn(position) === userColor;
  return positions.slice(0, -1).findLastIndex(isUserPly);
}

function describeStatus(game) {
  const { outcome, san, is_check: isCheck } = game.positions.at(-1);
  if (game.hasResigned) return "You resigned. The model wins.";
  if (outcome?.winner) return `Checkmate. ${outcome.winner === game.userColor ? "You win!" : "The model wins."}`;
  if (outcome) return `Draw by ${outcome.termination}.`;
  if (!isTurnOf(game, game.userColor)) return "The model is to move.";
  const reply = game.positions.length - 1 > game.firstPly ? `The model played ${san}. ` : "";
  return reply + (isCheck ? "You are in check." : "Your move.");
}

function renderPlayer(id, name, color, position) {
  const materialLead = computeMaterialLead(position, color);
  const icon = createElement("i", { class: color, role: "img", "aria-label": color });
  getElement(id).replaceChildren(icon, createElement("b", {}, name), materialLead > 0 ? `+${materialLead}` : "");
}

export class PlayView {
  /** `analyseGame` is called with a game's positions, its title and the user's colour. */
  constructor(model, analyseGame) {
    this.model = model;
    this.game = gameRecord.readValue() ?? createGame([model.start_position], "white");
    this.failedGame = null; // the game in which the model's reply last failed
    this.board = new Board("play-board", (uci) => this.playMove(uci));
    this.levelSelect = getElement("level");
    this.levelSelect.append(...model.levels.map((level) => new Option(level.label, level.name)));
    this.levelSelect.value = levelRecord.readValue();
    this.levelSelect.value ||= model.default_level;

    this.levelSelect.addEventListener("change", () => {
      levelRecord.writeValue(this.levelSelect.value);
      this.renderGame();
    });
    handleMoveForm("play-move-form", (text) => this.playMove(text));
    handleClick("new-game", () => this.startGame([model.start_position]));
    handleClick("take-back", () => this.takeBack());
    handleClick("resign", () => this.setGame({ ...this.game, hasResigned: true }));
    handleClick("retry-reply", () => this.requestReply());
    handleClick("download-pgn", () => this.downloadPgn());
    handleClick("analyse-game", () =>
      analyseGame(this.game.positions, `Your game against ${model.name}`, this.game.userColor),
    );
    addEventListener(
      "storage",
      reportErrors((event) => event.key === gameRecord.key && this.reloadGame()),
    );
  }

  showView() {
    this.board.redrawBoard();
    this.renderGame();
    this.requestReply();
  }

  reloadGame() {
    this.game = gameRecord.readValue() ?? this.game;
    this.renderGame();
  }

  setGame(game) {
    this.game = game;
    gameRecord.writeValue(game);
    this.renderGame();
    this.requestReply();
  }

  /** Resolve to whether a game started: the user may cancel. */
  async startGame(positions) {
    getElement("replace-warning").hidden = findTakeBackPly(this.game) < 0;
    const userColor = await promptChoice(getElement("new-game-dialog"));
    if (userColor) this.setGame(createGame(positions, userColor));
    return Boolean(userColor);
  }

  takeBack() {
    const { game } = this;
    const positions = game.hasResigned ? game.positions : game.positions.slice(0, findTakeBackPly(game) + 1);
    this.setGame({ ...game, positions, hasResigned: false });
  }

  /** The response is discarded if the game changed during the request. */
  async appendPosition(endpoint, fields) {
    const { game } = this;
    const position = await postJson(endpoint, { line: buildLine(game.positions), ...fields });
    if (game === this.game) this.setGame({ ...game, positions: [...game.positions, position] });
  }

  async playMove(text) {
    if (isGameOver(this.game)) throw new Error("The game is over. Start a new game, or take back a move.");
    if (!isTurnOf(this.game, this.game.userColor)) throw new Error("It is the model's turn.");
    await this.appendPosition("move", { move: text });
  }

  async requestReply() {
    const { game } = this;
    if (!isTurnOf(game, getOppositeColor(game.userColor))) return;
    try {
      await this.appendPosition("reply", { level: this.levelSelect.value });
    } catch (error) {
      this.failedGame = game;
      this.renderGame();
      showMessage(error.message);
    }
  }

  async downloadPgn() {
    const { positions, userColor, hasResigned } = this.game;
    const { pgn } = await postJson("pgn", {
      line: buildLine(positions),
      user_color: userColor,
      has_resigned: hasResigned,
    });
    const url = URL.createObjectURL(new Blob([pgn], { type: "application/x-chess-pgn" }));
    createElement("a", { href: url, download: "tinychess-game.pgn" }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  }

  renderGame() {
    const { game } = this;
    const { positions, userColor } = game;
    const position = positions.at(-1);
    this.board.showPosition(position, userColor, isTurnOf(game, userColor));
    renderPlayer("play-top-player", this.model.name, getOppositeColor(userColor), position);
    renderPlayer("play-bottom-player", "You", userColor, position);
    const createCell = (ply) => createElement("span", {}, positions[ply].san);
    renderMoveList(getElement("play-moves"), positions, positions.length - 1, createCell);
    getElement("play-status").textContent = describeStatus(game);
    getElement("play-status").classList.toggle("finished", isGameOver(game));
    getElement("level-description").textContent = this.model.levels[this.levelSelect.selectedIndex].description;
    getElement("retry-reply").hidden = game !== this.failedGame;
    getElement("take-back").disabled = !game.hasResigned && findTakeBackPly(game) < 0;
    getElement("resign").disabled = isGameOver(game);
  }
}
