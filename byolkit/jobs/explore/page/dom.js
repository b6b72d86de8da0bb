// Small helpers for building the page. A user's words only ever become text nodes.

/** @typedef {Node | string | false | null | undefined} Child An empty one is left out. */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function findAs(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`The page has no ${kind.name} #${id}.`);
  return element;
}

/** @param {string} id */
export function find(id) {
  return findAs(id, HTMLElement);
}

/**
 * Text whose direction is its own, so that Arabic keeps its order beside an id or a number.
 * @param {string} text
 */
export function isolated(text) {
  return make("bdi", {}, text);
}

/** @param {string} key */
export function keyCap(key) {
  return make("kbd", { ariaHidden: "true" }, key);
}

/** @param {number} value */
export function number(value) {
  return value.toLocaleString("en");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {EventTarget | null} target */
export function isTextBox(target) {
  return target instanceof HTMLInputElement && target.type !== "checkbox";
}

/**
 * Opens a modal dialog, which leaves the page when it is closed.
 * @param {string} title
 * @param {Child[]} children
 */
export function openDialog(title, ...children) {
  const dialog = make("dialog", { ariaLabel: title });
  const close = make("button", { ariaLabel: "Close", onclick: () => dialog.close() }, "×");
  fill(dialog, make("div", { className: "dialog-top" }, make("h2", {}, title), close), ...children);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

const TOAST_MILLISECONDS = 10_000;
let toastTimer = 0;

/**
 * Says what just happened. Without arguments it takes the last message away.
 * @param {Child[]} children
 */
export function toast(...children) {
  fill(find("toast"), ...children);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(find("toast")), TOAST_MILLISECONDS);
}
