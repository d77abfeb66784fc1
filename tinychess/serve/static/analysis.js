// The game that the Analyse and Look inside views share. It is in sessionStorage, so each tab has its own.

import { buildTopMoveArrows, renderRatingTable, renderTopMoves, renderValue } from "./analyse_panel.js";
import { buildLine, postBlob, postJson } from "./api.js";
import { Board } from "./board.js";
import { Curve } from "./curve.js";
import {
  capitalize,
  createElement,
  getElement,
  handleClick,
  handleMoveForm,
  reportErrors,
  showMessage,
} from "./dom.js";
import { connectImportDialog } from "./import_dialog.js";
import {
  buildIllegalArrows,
  convertToLogScale,
  renderBelief,
  renderIllegalMoves,
  renderMistake,
} from "./inside_panel.js";
import { LatestRequest } from "./latest_request.js";
import { renderMoveList } from "./move_list.js";
import { getOppositeColor, getTurn, isPositionList } from "./position.js";
import { StoredRecord } from "./storage.js";

// `games` are the server's `ImportedGame` records. `state` is immutable:
// {gameIndex, mainLine, variation, ply, orientation}. `variation` is null, or all positions from the start.
const gamesRecord = new StoredRecord("sessionStorage", "games", (games) => games.every((game) => game.comments));
const stateRecord = new StoredRecord(
  "sessionStorage",
  "analysis",
  (state) => isPositionList(state.mainLine) && state.ply in (state.variation ?? state.mainLine),
);

function createUnannotatedGame(title) {
  return { title, details: "", comments: [], mistake: null };
}

/** The number of leading positions that `positions` shares with `mainLine`. */
function countSharedPositions(positions, mainLine) {
  const firstDifference = positions.findIndex((position, ply) => position.uci !== mainLine[ply]?.uci);
  return firstDifference < 0 ? positions.length : firstDifference;
}

function describePosition(position, isLast) {
  const { outcome } = position;
  if (outcome && isLast) return `${capitalize(outcome.termination)}, ${outcome.result}`;
  return `${capitalize(getTurn(position))} to move`;
}

export class AnalysisView {
  /** `playFrom` is called with the positions up to the current one. */
  constructor(model, playFrom) {
    this.model = model;
    this.viewName = null; // "analyse", "inside", or null while hidden
    this.games = gamesRecord.readValue() ?? [];
    this.state = stateRecord.readValue();
    if (!this.games[this.state?.gameIndex]) {
      this.games = [createUnannotatedGame("Moves")];
      this.state = { gameIndex: 0, mainLine: [model.start_position], variation: null, ply: 0, orientation: "white" };
    }
    this.setGames(this.games);
    this.board = new Board("analysis-board", (uci) => this.playMove(uci));
    this.believedBoard = new Board("believed-board");
    this.valueCurve = new Curve("value-curve", (ply) => this.selectPly(ply));
    this.illegalCurve = new Curve("illegal-curve", (ply) => this.selectPly(ply));
    this.analysisRequest = new LatestRequest("analysis", () => this.renderAnalysis());
    this.inspectionRequest = new LatestRequest("inspection", () => this.renderInspection());
    this.curvesRequest = new LatestRequest("curves", () => this.renderCurves());
    this.ratingSelect = getElement("rating");
    this.ratingSelect.append(new Option("None (best play)", ""), ...model.ratings.map((rating) => new Option(rating)));
    this.connectControls(playFrom);
  }

  connectControls(playFrom) {
    const steps = [
      ["step-first", "Home", () => 0],
      ["step-back", "ArrowLeft", () => this.state.ply - 1],
      ["step-forward", "ArrowRight", () => this.state.ply + 1],
      ["step-last", "End", () => Infinity],
    ];
    for (const [id, key, getPly] of steps) {
      handleClick(id, () => this.selectPly(getPly()));
      addEventListener("keydown", (event) => {
        if (event.key !== key || !this.acceptsShortcut(event)) return;
        event.preventDefault();
        this.selectPly(getPly());
      });
    }
    handleClick("flip-board", () => this.updateState({ orientation: getOppositeColor(this.state.orientation) }));
    handleClick("leave-variation", () => this.updateState({ variation: null, ply: this.sharedCount - 1 }));
    handleClick("play-from-here", () => playFrom(this.positions.slice(0, this.state.ply + 1)));
    handleMoveForm("analysis-move-form", (text) => this.playMove(text));
    getElement("game").addEventListener(
      "change",
      reportErrors((event) => this.openGame(this.games, event.target.selectedIndex)),
    );
    getElement("fen").addEventListener("focus", (event) => event.target.select());
    this.ratingSelect.addEventListener("change", () => this.renderView());
    connectImportDialog((blob) => this.importGames(blob));
  }

  acceptsShortcut({ target, altKey, ctrlKey, metaKey, shiftKey }) {
    const isEditing = target.closest("select, dialog") || (target.matches("input") && target.value);
    return this.viewName !== null && !isEditing && !(altKey || ctrlKey || metaKey || shiftKey);
  }

  get positions() {
    return this.state.variation ?? this.state.mainLine;
  }

  get sharedCount() {
    return countSharedPositions(this.positions, this.state.mainLine);
  }

  get game() {
    return this.games[this.state.gameIndex];
  }

  /** The mistake from `eval`, if the current position is the one in which it was made. */
  get mistake() {
    const { mistake } = this.game;
    return mistake?.ply === this.state.ply && this.state.ply < this.sharedCount ? mistake : null;
  }

  showView(viewName) {
    this.viewName = viewName;
    if (viewName === null) return;
    getElement("analysis").classList.toggle("has-two-boards", viewName === "inside" && this.model.capabilities.board);
    this.board.redrawBoard();
    this.believedBoard.redrawBoard();
    this.renderView();
  }

  setGames(games) {
    this.games = games;
    gamesRecord.writeValue(games);
    getElement("game").replaceChildren(...games.map((game, index) => new Option(`${index + 1}. ${game.title}`)));
  }

  updateState(changes) {
    this.state = { ...this.state, ...changes };
    stateRecord.writeValue(this.state);
    this.renderView();
  }

  selectPly(ply) {
    const clampedPly = Math.max(0, Math.min(ply, this.positions.length - 1));
    if (clampedPly !== this.state.ply) this.updateState({ ply: clampedPly });
  }

  openPositions(positions, title, orientation) {
    this.setGames([createUnannotatedGame(title)]);
    this.updateState({ gameIndex: 0, mainLine: positions, variation: null, ply: positions.length - 1, orientation });
  }

  /** Nothing changes unless the server accepts the game. */
  async openGame(games, gameIndex) {
    const { line, mistake } = games[gameIndex];
    try {
      const { positions } = await postJson("positions", { line });
      if (games !== this.games) this.setGames(games);
      const orientation = mistake || positions.length === 1 ? getTurn(positions.at(-1)) : "white";
      this.updateState({ gameIndex, mainLine: positions, variation: null, ply: mistake?.ply ?? 0, orientation });
    } finally {
      getElement("game").selectedIndex = this.state.gameIndex;
    }
  }

  async importGames(blob) {
    const maxBytes = this.model.max_input_bytes;
    const endpoint = blob.size > maxBytes ? "import?truncated" : "import";
    const { games, warning } = await postBlob(endpoint, blob.slice(0, maxBytes));
    await this.openGame(games, 0);
    if (games[0].mistake) location.hash = "inside";
    if (warning) showMessage(warning);
  }

  /** A move that leaves a loaded game starts a variation. One at the end of a game without a variation extends it. */
  async playMove(text) {
    const { state } = this;
    const history = this.positions.slice(0, state.ply + 1);
    const position = await postJson("move", { line: buildLine(history), move: text });
    if (state !== this.state) return;
    const ply = state.ply + 1;
    const positions = [...history, position];
    if (position.uci === this.positions[ply]?.uci) this.updateState({ ply });
    else if (countSharedPositions(positions, state.mainLine) > ply) this.updateState({ variation: null, ply });
    else if (!this.game.line && ply === state.mainLine.length && !state.variation)
      this.updateState({ mainLine: positions, ply });
    else this.updateState({ variation: positions, ply });
  }

  renderView() {
    if (this.viewName === null) return;
    const { positions } = this;
    const { ply, orientation } = this.state;
    const rating = Number(this.ratingSelect.value) || null;
    const request = this.viewName === "analyse" ? this.analysisRequest : this.inspectionRequest;
    request.setContent({ line: buildLine(positions.slice(0, ply + 1)), rating });
    if (this.viewName === "inside" || this.model.capabilities.value)
      this.curvesRequest.setContent({ line: buildLine(positions), rating });

    this.board.showArrows([]);
    this.board.showPosition(positions[ply], orientation, true);
    getElement("value-bar").classList.toggle("flipped", orientation === "black");
    this.renderGame();
    this.renderCurves();
    renderMistake(this.mistake, this.model.name);
    // Until the response arrives the panels keep their content, so that they do not flicker.
    getElement("analysis").ariaBusy = !request.response;
    if (request.response) request.handleResponse();
  }

  renderGame() {
    const { positions, game, sharedCount } = this;
    const { ply, gameIndex, variation } = this.state;
    const position = positions[ply];
    const getComment = (index) => (index < sharedCount && game.comments[index]) || "";
    const createCell = (index) => {
      const className = index >= sharedCount ? "variation" : getComment(index) && "has-comment";
      // One tab stop for the whole list: the arrow keys move inside it.
      const cell = createElement(
        "button",
        { class: className, tabindex: index === ply ? 0 : -1 },
        positions[index].san,
      );
      cell.addEventListener("click", () => this.selectPly(index));
      return cell;
    };
    renderMoveList(getElement("analysis-moves"), positions, ply, createCell);

    const description = describePosition(position, ply === positions.length - 1);
    const hasTwoBoards = getElement("analysis").classList.contains("has-two-boards");
    const caption = hasTwoBoards
      ? [createElement("b", {}, "The true board"), createElement("span", {}, description)]
      : [createElement("b", {}, description)];
    getElement("analysis-caption").replaceChildren(createElement("i", { class: getTurn(position) }), ...caption);
    getElement("game").selectedIndex = gameIndex;
    getElement("game-field").hidden = this.games.length === 1;
    getElement("game-title").hidden = this.games.length > 1;
    getElement("game-title").textContent = game.title;
    getElement("game-details").textContent = game.details;
    getElement("comment").textContent = getComment(ply);
    getElement("fen").value = position.fen;
    getElement("leave-variation").hidden = !variation;
    getElement("play-from-here").disabled = position.outcome !== null;
  }

  renderAnalysis() {
    if (this.viewName !== "analyse") return;
    const analysis = this.analysisRequest.response ?? { moves: [], white_score: null, moves_by_rating: [] };
    this.board.showArrows(buildTopMoveArrows(analysis));
    renderTopMoves(
      analysis.moves,
      this.positions[this.state.ply + 1],
      reportErrors((uci) => this.playMove(uci)),
    );
    renderValue(analysis.white_score);
    renderRatingTable(this.model.ratings, analysis.moves_by_rating);
    getElement("analysis").ariaBusy = false;
  }

  renderInspection() {
    if (this.viewName !== "inside") return;
    const inspection = this.inspectionRequest.response;
    this.board.showArrows(buildIllegalArrows(inspection, this.mistake));
    renderIllegalMoves(inspection);
    renderBelief(this.believedBoard, inspection?.belief, this.state.orientation);
    getElement("analysis").ariaBusy = false;
  }

  renderCurves() {
    const curves = this.curvesRequest.response;
    const lastPly = this.positions.length - 1;
    this.valueCurve.renderCurve(curves?.white_scores ?? [], this.state.ply, lastPly);
    this.illegalCurve.renderCurve(curves?.illegal_probabilities.map(convertToLogScale) ?? [], this.state.ply, lastPly);
  }
}
