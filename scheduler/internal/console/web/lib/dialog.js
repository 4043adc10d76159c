// Modal dialogs. The browser keeps the focus inside one, and closes it on Escape.

import { h, patch } from "./dom.js";
import { rememberFocus } from "./focus.js";

/** @type {Set<Dialog>} */
const open = new Set();

export class Dialog {
  #element = h("dialog", { "aria-labelledby": "dialog-title", "aria-describedby": "dialog-gist" });
  #closed = new AbortController();
  #restoreFocus;
  /** Ends when the dialog closes. */
  signal = this.#closed.signal;

  /** Takes the place of any other dialog. @param {string} title */
  constructor(title) {
    closeDialogs();
    this.title = title;
    this.#restoreFocus = rememberFocus();
    this.#element.addEventListener("close", this.close.bind(this));
    // The key that opened it must not also confirm it, by being held down.
    this.#element.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
    open.add(this);
  }

  /**
   * The first call focuses whatever has autofocus, or else the title. A screen reader then reads "#dialog-gist".
   * @param {import("./dom.js").Children} children
   */
  show(...children) {
    if (this.signal.aborted) return;
    patch(this.#element, h("h2", { id: "dialog-title", tabindex: "-1" }, this.title), children);
    if (this.#element.isConnected) return;
    document.body.appendChild(this.#element).showModal();
    if (!this.#element.querySelector("[autofocus]")) this.#element.querySelector("h2")?.focus();
  }

  /** @param {string} label @param {import("./dom.js").Attributes} [attributes] */
  closeButton(label, attributes) {
    return h("button", { ...attributes, type: "button", "data-key": "close", onclick: () => this.close() }, label);
  }

  close() {
    if (!open.delete(this)) return;
    this.#closed.abort();
    this.#element.close();
    this.#element.remove();
    this.#restoreFocus();
  }
}

export function closeDialogs() {
  for (const dialog of open) dialog.close();
}
