// An area chart with one value for each ply. A click or a drag selects a ply.

import { getElement } from "./dom.js";

function createShape(tagName, attributes) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  return shape;
}

export class Curve {
  constructor(id, selectPly) {
    this.svg = getElement(id).querySelector("svg");
    this.svg.setAttribute("viewBox", "0 0 1 1");
    this.svg.setAttribute("preserveAspectRatio", "none");
    this.lastPly = 0;
    const handlePointer = (event) => {
      if (event.type !== "click" && !event.buttons) return;
      const bounds = this.svg.getBoundingClientRect();
      selectPly(Math.round(((event.clientX - bounds.left) / bounds.width) * this.lastPly));
    };
    this.svg.addEventListener("click", handlePointer);
    this.svg.addEventListener("pointermove", handlePointer);
  }

  /** `heights` are from 0 to 1, one for each of the plies 0 to `lastPly`, or empty while they are computed. */
  renderCurve(heights, currentPly, lastPly) {
    this.lastPly = lastPly;
    const samples = heights.length === 1 ? [heights[0], heights[0]] : heights;
    const points = samples.map((height, ply) => `${ply / (samples.length - 1)},${1 - height}`);
    const cursorX = lastPly ? currentPly / lastPly : 0;
    this.svg.replaceChildren(
      createShape("polygon", { points: ["0,1", ...points, "1,1"].join(" ") }),
      createShape("line", { class: "midline", x1: 0, x2: 1, y1: 0.5, y2: 0.5 }),
      createShape("line", { class: "cursor", x1: cursorX, x2: cursorX, y1: 0, y2: 1 }),
    );
  }
}
