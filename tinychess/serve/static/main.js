// Starts the page, and selects the view from the URL's fragment: #play, #analyse or #inside, with an optional ?text=.

import { AnalysisView } from "./analysis.js";
import { fetchModel } from "./api.js";
import { getElement, hideMessage, reportErrors, showMessage } from "./dom.js";
import { PlayView } from "./play.js";

const VIEW_NAMES = ["play", "analyse", "inside"];

/** Hide each element whose `data-view` is another view, or whose `data-capability` the model lacks. */
function updateVisibility(viewName, capabilities) {
  getElement("play").hidden = viewName !== "play";
  getElement("analysis").hidden = viewName === "play";
  for (const element of document.querySelectorAll("[data-view], [data-capability]")) {
    const { view, capability } = element.dataset;
    element.hidden = Boolean((view && view !== viewName) || (capability && !capabilities[capability]));
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${viewName}` ? "page" : null;
  }
}

async function startPage() {
  const model = await fetchModel();
  document.title = `${model.name} · tinychess`;
  getElement("model-summary").textContent = `${model.name} · ${model.parameter_count.toLocaleString("en")} parameters`;

  const playView = new PlayView(model, (positions, title, orientation) => {
    analysisView.openPositions(positions, title, orientation);
    location.hash = "analyse";
  });
  const analysisView = new AnalysisView(model, async (positions) => {
    if (await playView.startGame(positions)) location.hash = "play";
  });

  async function showRoute() {
    const [path, query] = location.hash.slice(1).split(/\?(.*)/s);
    const viewName = VIEW_NAMES.includes(path) ? path : "play";
    const text = new URLSearchParams(query).get("text");
    updateVisibility(viewName, model.capabilities);
    scrollTo(0, 0);
    analysisView.showView(viewName === "play" ? null : viewName);
    if (viewName === "play") playView.showView();
    if (text === null) return;
    history.replaceState(null, "", `#${viewName}`); // a reload must not import the text again
    await analysisView.importGames(new Blob([text]));
  }

  const handleRoute = () => showRoute().catch((error) => showMessage(error.message));
  addEventListener("hashchange", handleRoute);
  document.querySelector("nav").addEventListener("click", hideMessage);
  await handleRoute();
}

getElement("message").querySelector("button").addEventListener("click", hideMessage);
addEventListener("keydown", (event) => event.key === "Escape" && hideMessage());
reportErrors(startPage)();
