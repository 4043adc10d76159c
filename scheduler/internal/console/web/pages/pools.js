// Pools by tenant, with what holds each.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { plural, poolName, scopeName } from "../lib/text.js";
import { code, empty, heading, loaded, state, table } from "../parts/basics.js";
import { Marks } from "../parts/cores.js";
import { findFilter, found } from "../parts/filters.js";
import { Slicer } from "../parts/paging.js";
import { stopButtons } from "../stop/buttons.js";
import { effect, Holds } from "../stop/holds.js";

/** @import { Visit } from "../shell.js" */

const POOLS_SHOWN = 50;

/** @param {Visit} visit */
export function poolsPage(visit) {
  const list = poolList(visit);
  return { title: "Pools", draw: () => [heading("Pools"), list()] };
}

/** @param {Visit} visit */
export function poolList(visit) {
  const { me, query, redraw } = visit;
  const feed = visit.feed((signal) => Promise.all([call("FleetService/GetFleet", {}, signal), Holds.load(signal)]));
  const slicer = new Slicer();

  /** @param {string} tenant @param {pb.Pool[]} pools @param {Marks} marks @param {Holds} holds */
  const tenantBlock = (tenant, pools, marks, holds) => h("div", { class: "stack tenant", "data-key": `tenant ${tenant}`, tabindex: "-1" },
    h("div", { class: "heading" }, h("h2", {}, `Tenant ${tenant}`), stopButtons(me, { kind: "tenant", name: tenant }, holds.on("tenant", tenant))),
    table(`Pools of ${tenant}`, ["Pool", "State", "Size", "Actions"], pools.map((pool) => {
      const name = poolName(pool);
      return {
        key: name,
        cells: [
          h("span", { class: "marked" }, marks.of(name), h("a", { href: href(["sessions"], { pool: name }) }, name)),
          poolState(name, holds),
          `${plural(pool.vcpus, "vCPU")} · ${pool.memory} · ${pool.sensitivity}`,
          stopButtons(me, { kind: "pool", name }, holds.on("pool", name)),
        ],
      };
    })));

  return () => [
    h("div", { class: "filters", "data-key": "filters" }, findFilter("Find a pool", query, redraw)),
    loaded(feed, ([{ pools }, own]) => {
      if (pools.length === 0) return empty("There are no pools yet. ", code("bulkhead apply"), " makes them.");
      const [marks, holds] = [new Marks(pools), own.withWider(visit)];
      const { shown, pager } = slicer.slice(pools.filter((pool) => found(query, poolName(pool))), POOLS_SHOWN, "pools", redraw);
      const tenants = [...new Set(shown.map((pool) => pool.tenant))];
      return [
        shown.length === 0 && empty("No pool matches."),
        tenants.map((tenant) => tenantBlock(tenant, shown.filter((pool) => pool.tenant === tenant), marks, holds)),
        pager,
      ];
    }),
  ];
}

/** @param {string} name @param {Holds} holds */
function poolState(name, holds) {
  const over = [...new Set([...holds.over(name), ...holds.on("pool", name)])];
  if (over.length === 0) return holds.whole ? state("open") : state("unknown", "too many holds to tell");
  return over.map((hold) => h("p", {}, effect(hold), " ",
    h("span", { class: "muted" }, hold.scope.kind !== "pool" && `with ${scopeName(hold.scope)}, `, `by ${hold.who || hold.kind}`, hold.node && ` on ${hold.node} only`),
    hold.reason && `: ${hold.reason}`));
}
