// Lists are shown a page at a time, however long they are.

import { h } from "../lib/dom.js";
import { number } from "../lib/text.js";

/**
 * A button that leads nowhere stays in place, so that it keeps the focus.
 * @param {string} what @param {string} position @param {(() => void) | false} back @param {(() => void) | false} on
 */
function pager(what, position, back, on) {
  /** @param {string} text @param {(() => void) | false} go */
  const button = (text, go) => h("button", { onclick: go, "aria-disabled": String(!go), "aria-label": `${text} ${what}` }, text);
  return (back || on) && h("div", { class: "pager", "data-key": `pager ${what}` },
    h("span", { class: "muted", role: "status" }, position), button("Previous", back), button("Next", on));
}

/** Pages through a list that the console has all of. */
export class Slicer {
  page = 0;

  /**
   * @template T
   * @param {T[]} items @param {number} size @param {string} what @param {() => void} changed
   */
  slice(items, size, what, changed) {
    this.page = Math.max(0, Math.min(this.page, Math.ceil(items.length / size) - 1));
    const [from, to] = [this.page * size, Math.min((this.page + 1) * size, items.length)];
    /** @param {number} by */
    const turn = (by) => () => {
      this.page += by;
      changed();
    };
    const position = `${number(from + 1)}–${number(to)} of ${number(items.length)}`;
    return { shown: items.slice(from, to), pager: pager(what, position, from > 0 && turn(-1), to < items.length && turn(1)) };
  }
}

/** Pages through a list that the servers keep. */
export class Cursor {
  /** Those of the pages so far. @type {string[]} */
  #tokens = [];

  get token() {
    return this.#tokens.at(-1) ?? "";
  }

  rewind() {
    this.#tokens = [];
  }

  /** @param {string} next The page's next_page_token. @param {string} what @param {() => void} changed */
  pager(next, what, changed) {
    /** @param {string[]} tokens */
    const turn = (tokens) => () => {
      this.#tokens = tokens;
      changed();
    };
    return pager(what, `Page ${this.#tokens.length + 1}`,
      this.#tokens.length > 0 && turn(this.#tokens.slice(0, -1)), next !== "" && next !== this.token && turn([...this.#tokens, next]));
  }
}
