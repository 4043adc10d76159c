// Controls that narrow a page down, and keep their values in its address.

import { edited, h } from "../lib/dom.js";
import { setFilter } from "../lib/route.js";
import { field } from "./basics.js";

/** @param {URLSearchParams} query @param {string} name @param {() => void} changed */
const setter = (query, name, changed) => edited((value) => {
  setFilter(query, name, value.trim());
  changed();
});

/** @param {string} label @param {URLSearchParams} query @param {() => void} changed */
export function findFilter(label, query, changed) {
  return field(label, h("input", { type: "search", spellcheck: "false", value: query.get("find") ?? "", oninput: setter(query, "find", changed) }));
}

/** @param {URLSearchParams} query @param {string[]} texts */
export function found(query, ...texts) {
  const wanted = (query.get("find") ?? "").toLowerCase();
  return texts.some((text) => text.includes(wanted));
}

/**
 * @param {string} label
 * @param {URLSearchParams} query
 * @param {string} name
 * @param {Record<string, string>} choices The text for each value.
 * @param {() => void} changed
 */
export function choiceFilter(label, query, name, choices, changed) {
  return field(label, h("select", { onchange: setter(query, name, changed) },
    Object.entries(choices).map(([value, text]) => h("option", { value, selected: value === (query.get(name) ?? "") }, text))));
}
