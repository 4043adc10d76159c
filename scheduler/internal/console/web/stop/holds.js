// The holds in force: which cover what, and how they are listed.

import { callPages } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { ago, scopeLink, state, table } from "../parts/basics.js";

const MAX_PAGES = 10;
const WIDEST_FIRST = ["fleet", "tenant", "node", "pool", "session"];
/** @type {Record<string, string>} */
const EFFECTS = { pause: "paused", revoke: "revoked", resume: "resuming", supervise: "supervised" };

/** @param {pb.Hold} hold */
const keyOf = (hold) => `${hold.node} ${hold.id}`;

export class Holds {
  /** @type {Map<string, pb.Hold[]>} */
  #byScope = new Map();

  /** @param {pb.Hold[]} holds @param {boolean} whole Whether these are all. */
  constructor(holds, whole) {
    this.whole = whole;
    this.all = [...new Map(holds.map((hold) => [keyOf(hold), hold])).values()]
      .sort((a, b) => WIDEST_FIRST.indexOf(a.scope.kind) - WIDEST_FIRST.indexOf(b.scope.kind));
    for (const hold of this.all) {
      const { kind, name } = hold.scope;
      this.#byScope.set(`${kind} ${name}`, [...this.on(kind, name), hold]);
    }
  }

  /** @param {AbortSignal} signal */
  static async load(signal) {
    const { pages, whole } = await callPages("StopService/ListHolds", MAX_PAGES, signal);
    return new Holds(pages.flatMap((page) => page.holds), whole);
  }

  /** Adds the holds on the fleet and on nodes, which a tenant learns of only from the status. @param {import("../shell.js").Visit} visit */
  withWider({ me, status }) {
    const wider = me.tenant ? status()?.holds.filter(({ scope }) => scope.kind !== "session" && scope.kind !== "pool" && (scope.kind !== "tenant" || me.pools.length > 0)) : [];
    return wider?.length ? new Holds([...this.all, ...wider], this.whole) : this;
  }

  /** Those on exactly this scope, supervisions too. @param {string} kind @param {string} name */
  on(kind, name) {
    return this.#byScope.get(`${kind} ${name}`) ?? [];
  }

  /** Those that stop all of a pool, or all of it on one node. @param {string} pool @param {string} [node] */
  over(pool, node = "") {
    return [...this.on("fleet", ""), ...this.on("tenant", pool.split("/")[0]), ...this.on("node", node), ...this.on("pool", pool)]
      .filter((hold) => hold.action !== "supervise" && (!hold.node || hold.node === node));
  }
}

/** @param {pb.Hold} hold */
export const effect = (hold) => state(EFFECTS[hold.action] ?? hold.action);

/** @param {pb.Hold} hold */
function placedBy({ who, kind, node }) {
  if (node) return `root on ${node}, who alone can lift it`;
  return [who || kind, who && who !== kind && h("span", { class: "muted" }, ` · ${kind}`)];
}

/** @param {string} label @param {pb.Hold[]} holds @param {(hold: pb.Hold) => import("../lib/dom.js").Child} [actions] */
export function holdTable(label, holds, actions) {
  return table(label, ["Scope", "State", "Reason", "By", "Since", ...(actions ? ["Actions"] : [])], holds.map((hold) => ({
    key: keyOf(hold),
    cells: [scopeLink(hold.scope), effect(hold), hold.reason, placedBy(hold), ago(hold.created_at), actions?.(hold)],
  })));
}

/** A short form, for a dialog. @param {string} title @param {pb.Hold[]} holds */
export function holdList(title, holds) {
  return holds.length > 0 && h("div", { class: "holds", "data-key": title }, h("h3", {}, title),
    h("ul", {}, holds.map((hold) => h("li", {}, effect(hold), " ", scopeLink(hold.scope), ", by ", placedBy(hold), hold.reason && `: ${hold.reason}`))));
}
