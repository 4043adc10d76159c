// The small pieces that every page is made of.

import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { age, dateAndTime, scopeName } from "../lib/text.js";

/** @import { Child, Children } from "../lib/dom.js" */

const TONES = new Map(Object.entries({
  good: ["ready", "running", "open", "ok", "confirmed", "passed", "prevented"],
  warn: ["paused", "held", "resuming", "pending", "draining", "releasing", "suspended", "stopping", "partial", "inconclusive"],
  bad: ["unreachable", "unfit", "revoked", "failed", "lost", "denied", "unconfirmed", "breached"],
}).flatMap(([tone, words]) => words.map((word) => [word, tone])));

/** A state, with a shape and a colour for how worrying it is. @param {string} word @param {string} [text] */
export const state = (word, text = word) => h("span", { class: `state ${TONES.get(word) ?? ""}` }, text);

/** @param {Child} title @param {Children} beside */
export const heading = (title, ...beside) => h("div", { class: "heading", "data-key": "heading" }, h("h1", { tabindex: "-1" }, title), beside);

/** @param {string} title @param {Children} children */
export function section(title, ...children) {
  return h("section", { class: "stack", "data-key": title, "aria-label": title, tabindex: "-1" }, h("h2", {}, title), children);
}

/** @param {Children} children */
export const note = (...children) => h("p", { class: "muted" }, children);

/** @param {Children} children */
export const empty = (...children) => h("p", { class: "empty" }, children);

/** It is there even when empty, so that a screen reader announces its text. @param {string} text */
export const problem = (text) => h("p", { class: "problem", role: "alert", "data-key": "problem" }, text);

/** @param {string} label @param {Child} control */
export const field = (label, control) => h("label", { class: "field", "data-key": label }, h("span", {}, label), control);

/** @param {Children} children */
export const code = (...children) => h("code", {}, children);

/** @param {string | undefined} time */
export const ago = (time) => time && h("time", { datetime: time, title: dateAndTime(time) }, `${age(time)} ago`);

/**
 * @template T
 * @param {import("../lib/feed.js").Feed<T>} feed
 * @param {(value: T) => Child} draw
 */
export function loaded(feed, draw) {
  return feed.value === undefined ? empty(feed.error?.message ?? "Loading…") : draw(feed.value);
}

/** Leaves out the facts that are empty. @param {Record<string, Child>} all */
export function facts(all) {
  return h("dl", { class: "facts" }, Object.entries(all).map(([name, value]) => value && h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value))));
}

/**
 * On a narrow screen each row becomes a block, and each cell shows its column's name.
 * @param {string} label
 * @param {string[]} columns
 * @param {{ key: string, cells: Children }[]} rows
 */
export function table(label, columns, rows) {
  return h("table", { "aria-label": label, "data-key": label },
    h("thead", {}, h("tr", {}, columns.map((name) => h("th", { scope: "col", "data-column": name }, name)))),
    h("tbody", {}, rows.map(({ key, cells }) =>
      h("tr", { "data-key": key, tabindex: "-1" }, columns.map((name, i) => h("td", { "data-column": name }, cells[i]))))));
}

/** Links to the page of a scope, if it has one. @param {string} kind @param {string} name @param {string} [text] */
export function link(kind, name, text = name) {
  if (kind === "session" || kind === "node") return h("a", { href: href([`${kind}s`, name]) }, text);
  return kind === "fleet" ? text : h("a", { href: href(["pools"], { find: kind === "tenant" ? `${name}/` : name }) }, text);
}

/** @param {pb.Scope} scope */
export const scopeLink = (scope) => link(scope.kind, scope.name, scopeName(scope));
