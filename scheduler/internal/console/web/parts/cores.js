// A node's cores, each with the colour and the letter of the pool that has it.

import { h } from "../lib/dom.js";
import { plural, poolName } from "../lib/text.js";
import { link } from "./basics.js";

/** As many as style/fleet.css has. */
const COLOURS = 8;

/** A, B, … Z, AA, AB, … @param {number} index @returns {string} */
const letters = (index) => (index < 26 ? "" : letters(Math.floor(index / 26) - 1)) + String.fromCharCode(65 + index % 26);

/** Colours repeat, and letters do not. Both stay as they are until a pool is added or deleted. */
export class Marks {
  #places;

  /** @param {pb.Pool[]} pools */
  constructor(pools) {
    this.#places = new Map(pools.map(poolName).sort().map((name, i) => [name, i]));
  }

  /** @param {string} pool @param {boolean} [held] */
  of(pool, held = false) {
    const place = this.#places.get(pool);
    const colour = place === undefined ? "" : `owner-${place % COLOURS}`;
    return h("span", { class: `core ${colour} ${held ? "held" : ""}`, title: pool, "aria-hidden": "true" }, place === undefined ? "?" : letters(place));
  }
}

/** @param {pb.Node[]} nodes */
export function coresByPool(nodes) {
  /** @type {Map<string, number>} */
  const totals = new Map();
  for (const [pool, cores] of nodes.flatMap((node) => Object.entries(node.cores_by_pool))) totals.set(pool, (totals.get(pool) ?? 0) + cores);
  return totals;
}

/** Says which pool each letter on these nodes stands for. @param {pb.Node[]} nodes @param {Marks} marks */
export function ownerList(nodes, marks) {
  return h("ul", { class: "owners small", "data-key": "owners" },
    [...coresByPool(nodes).keys()].sort().map((pool) => h("li", { "data-key": pool }, marks.of(pool), link("pool", pool))));
}

export const freeCore = () => h("span", { class: "core free", "aria-hidden": "true" });

/** @param {pb.Node} node @param {Marks} marks @param {import("../stop/holds.js").Holds} holds */
export function coreMap(node, marks, holds) {
  const owners = Object.keys(node.cores_by_pool).sort().map((pool) => ({ pool, cores: node.cores_by_pool[pool], held: holds.over(pool, node.name).length > 0 }));
  const inWords = owners.map(({ pool, cores, held }) => `${pool} has ${plural(cores, "core")}${held ? ", held" : ""}`);
  return h("div", { class: "cores", role: "img", "aria-label": [...inWords, `${node.free_cores} free`].join("; ") },
    owners.map(({ pool, cores, held }) => Array.from({ length: cores }, () => marks.of(pool, held))),
    Array.from({ length: node.free_cores }, freeCore));
}
