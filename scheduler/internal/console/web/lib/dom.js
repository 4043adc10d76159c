// Builds elements, and brings a page up to date without disturbing whoever is using it.
// A string only ever becomes a text node or an attribute's value.

import { rememberFocus } from "./focus.js";
import { visible } from "./text.js";

/** @typedef {Node | string | false | null | undefined | Children} Child */
/** @typedef {Child[]} Children */
/** @typedef {Record<string, string | boolean | undefined | ((event: Event) => unknown)>} Attributes */

const HANDLERS = /** @type {const} */ (["onclick", "oninput", "onchange", "onsubmit"]);

/**
 * An element with a "data-key" is only ever updated to one with the same key. Give one to whatever acts
 * on one thing of many, or a button could come to stop another than the one it was about to be pressed for.
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {Children} children
 */
export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodesOf(children));
  return element;
}

/** @param {Child} child @returns {Node[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (!child) return [];
  return [typeof child === "string" ? document.createTextNode(visible(child)) : child];
}

/** Makes a form's handler. @param {(form: FormData) => unknown} act */
export const submitted = (act) => (/** @type {Event} */ event) => {
  event.preventDefault();
  act(new FormData(/** @type {HTMLFormElement} */ (event.currentTarget)));
};

/** Makes the handler of an input or a select. @param {(value: string) => unknown} act */
export const edited = (act) => (/** @type {Event} */ event) => act(/** @type {HTMLInputElement} */ (event.currentTarget).value);

/**
 * Gives parent these children. It keeps the elements that it can, and so their focus, selection, scroll
 * position and what has been typed in them.
 * @param {Element} parent
 * @param {Children} children
 */
export function patch(parent, ...children) {
  const restoreFocus = parent.contains(document.activeElement) ? rememberFocus() : undefined;
  patchChildren(parent, nodesOf(children));
  restoreFocus?.();
}

/** @param {Node} node */
const identity = (node) => `${node.nodeName} ${node instanceof Element ? node.getAttribute("data-key") : ""}`;

/** @param {Node} parent @param {Node[]} wanted */
function patchChildren(parent, wanted) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const alike = spare.get(identity(node)) ?? [];
    alike.push(node);
    spare.set(identity(node), alike);
  }
  const nodes = wanted.map((node) => {
    const old = spare.get(identity(node))?.pop();
    return old ? update(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();

  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} old @param {Node} fresh */
function update(old, fresh) {
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    for (const name of HANDLERS) if (old[name] !== fresh[name]) Object.assign(old, { [name]: fresh[name] });
    patchChildren(old, [...fresh.childNodes]);
  } else if (old.nodeValue !== fresh.nodeValue) {
    old.nodeValue = fresh.nodeValue;
  }
  return old;
}
