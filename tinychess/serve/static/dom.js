// DOM helpers. Text enters the page only as text nodes: no module parses HTML.

export function getElement(id) {
  return document.getElementById(id);
}

/** `children` are nodes or strings. An attribute whose value is null is omitted. */
export function createElement(tagName, attributes, ...children) {
  const element = document.createElement(tagName);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/** Set the CSS variable `--share`, which sizes bars and shades cells. `share` is from 0 to 1. */
export function setShare(element, share) {
  element.style.setProperty("--share", `${100 * share}%`);
  return element;
}

/** A percentage, or odds such as "1 in 2.5M" where that would have too many zeros. */
export function formatProbability(probability) {
  if (probability < 1e-12) return "0%";
  if (probability < 1e-5) return `1 in ${(1 / probability).toLocaleString("en", { notation: "compact" })}`;
  const percent = 100 * probability;
  return `${percent >= 1 ? percent.toFixed(1) : percent.toPrecision(2)}%`;
}

export function capitalize(text) {
  return text[0].toUpperCase() + text.slice(1);
}

export function showMessage(text) {
  getElement("message").hidden = false;
  getElement("message").firstChild.textContent = text;
}

export function hideMessage() {
  getElement("message").hidden = true;
}

/** Wrap a user's action, so that it clears the previous message and shows its own error. */
export function reportErrors(action) {
  return async (...parameters) => {
    hideMessage();
    try {
      await action(...parameters);
    } catch (error) {
      showMessage(error.message);
    }
  };
}

export function handleClick(id, action) {
  getElement(id).addEventListener("click", reportErrors(action));
}

/** A rejected move stays in the field, selected, so that it can be corrected or typed over. */
export function handleMoveForm(id, playMove) {
  const input = getElement(id).elements.move;
  const submitMove = reportErrors(async () => {
    const text = input.value;
    input.select();
    await playMove(text);
    if (input.value === text) input.value = "";
  });
  getElement(id).addEventListener("submit", (event) => {
    event.preventDefault();
    if (input.value.trim()) submitMove();
  });
}

/** Resolve to the value of the button that closes the dialog, or to "" if it is cancelled. */
export function promptChoice(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Replace `container`'s children. If it held the keyboard focus, the element that `selector` finds receives it. */
export function replaceKeepingFocus(container, children, selector) {
  const hadFocus = container.contains(document.activeElement);
  container.replaceChildren(...children);
  if (hadFocus) container.querySelector(selector)?.focus({ preventScroll: true });
}
