// Nodes by partition with their cores, and beside them the pools that have those.

import { call, callPages } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { href } from "../lib/route.js";
import { number, plural, sum } from "../lib/text.js";
import { code, empty, link, loaded, note, section, state } from "../parts/basics.js";
import { coreMap, coresByPool, freeCore, Marks, ownerList } from "../parts/cores.js";
import { choiceFilter, findFilter, found } from "../parts/filters.js";
import { Slicer } from "../parts/paging.js";
import { stopButton } from "../stop/buttons.js";
import { Holds } from "../stop/holds.js";

const MAX_NODE_PAGES = 10;
const PARTITIONS_SHOWN = 8;
/** The partitions on a page divide these among them, in multiples of ROW. */
const NODES_SHOWN = 48;
const ROW = 6;
const POOLS_SHOWN = 12;

/** @typedef {Awaited<ReturnType<typeof load>>} Loaded */

/** @param {AbortSignal} signal */
async function load(signal) {
  const [{ pages, whole }, fleet, holds] = await Promise.all([
    callPages("NodeService/ListNodes", MAX_NODE_PAGES, signal), call("FleetService/GetFleet", {}, signal), Holds.load(signal),
  ]);
  const nodes = pages.flatMap((page) => page.nodes);
  return { nodes, whole, totals: coresByPool(nodes), marks: new Marks(fleet.pools), holds };
}

/** @param {pb.Node} node */
export const partitionOf = ({ partition }) => `${partition.sensitivity}:${partition.tenancy}`;

/** @param {import("../shell.js").Visit} visit */
export function nodeMap({ me, query, feed, redraw }) {
  const fleet = feed(load);
  const partitionSlicer = new Slicer();
  /** @type {Map<string, Slicer>} */
  const nodeSlicers = new Map();

  function filtered() {
    partitionSlicer.page = 0;
    nodeSlicers.clear();
    redraw();
  }

  /** @param {pb.Node} node */
  const matches = (node) => found(query, node.name, partitionOf(node), ...Object.keys(node.cores_by_pool)) && (!query.has("state") || node.state !== "ready");

  /** @param {Loaded} all */
  function partitions(all) {
    if (all.nodes.length === 0) return empty("No node has joined yet. ", code("bulkhead node --help"), " says how to add one.");
    const { shown, pager } = partitionSlicer.slice(byPartition(all.nodes.filter(matches)), PARTITIONS_SHOWN, "partitions", redraw);
    const each = ROW * Math.floor(NODES_SHOWN / ROW / shown.length);
    return [
      !all.whole && note(`These are the first ${number(all.nodes.length)} nodes by name.`),
      shown.length === 0 && empty("No node matches."),
      shown.map(([name, nodes]) => {
        const slicer = nodeSlicers.get(name) ?? new Slicer();
        nodeSlicers.set(name, slicer);
        const page = slicer.slice(nodes, each, `nodes of ${name}`, redraw);
        return h("div", { class: "partition", "data-key": name, tabindex: "-1" },
          h("div", { class: "heading" }, h("h3", {}, name), partitionSummary(nodes), page.pager),
          // The legend then lacks some of the letters.
          all.totals.size > POOLS_SHOWN && ownerList(page.shown, all.marks),
          h("ul", { class: "nodes" }, page.shown.map((node) => nodeCard(node, all))));
      }),
      pager,
    ];
  }

  return () => h("div", { class: "map", "data-key": "map" },
    section("Pools on cores", loaded(fleet, (all) => legend(me, all))),
    section("Nodes",
      h("div", { class: "filters", "data-key": "filters" },
        findFilter("Find a node, partition or pool", query, filtered),
        choiceFilter("Show", query, "state", { "": "All nodes", "other": "Not ready" }, filtered)),
      loaded(fleet, partitions)));
}

/** Whatever is not ready comes first, so that it is on the first page. @param {pb.Node[]} nodes */
function byPartition(nodes) {
  /** @type {Map<string, pb.Node[]>} */
  const groups = new Map();
  /** @param {pb.Node} node */
  const fine = (node) => Number(node.state === "ready");
  for (const node of nodes.toSorted((a, b) => fine(a) - fine(b))) {
    const group = groups.get(partitionOf(node)) ?? [];
    group.push(node);
    groups.set(partitionOf(node), group);
  }
  return [...groups].sort(([a, [firstOfA]], [b, [firstOfB]]) => fine(firstOfA) - fine(firstOfB) || a.localeCompare(b));
}

/** @param {pb.Node[]} nodes */
function partitionSummary(nodes) {
  const [cores, free] = [sum(nodes.map((node) => node.cores)), sum(nodes.map((node) => node.free_cores))];
  const unready = nodes.filter((node) => node.state !== "ready").length;
  return h("span", { class: "muted small" }, `${plural(nodes.length, "node")} · ${number(cores - free)} of ${plural(cores, "core")} in use`, unready > 0 && ` · ${number(unready)} not ready`);
}

/** @param {pb.Node} node @param {Loaded} all */
function nodeCard(node, { marks, holds }) {
  return h("li", { class: "card node", "data-key": node.name },
    h("div", { class: "title" }, link("node", node.name), state(node.state)),
    coreMap(node, marks, holds),
    h("p", { class: "muted small" }, [
      plural(node.sessions, "session"),
      node.claimed_by && `claimed by ${node.claimed_by}`,
      node.runtime === "simulated" ? node.runtime : node.isolation !== "kvm" && node.isolation && `${node.isolation} isolation`,
      node.problem,
    ].filter(Boolean).join(" · ")));
}

/** The busiest pools are listed by name, so that their buttons do not trade places as sessions come and go. @param {pb.Token} me @param {Loaded} all */
function legend(me, { totals, marks, holds }) {
  const busiest = [...totals].sort(([, a], [, b]) => b - a).slice(0, POOLS_SHOWN).sort(([a], [b]) => (a < b ? -1 : 1));
  return h("ul", { class: "card legend" },
    busiest.map(([pool, cores]) => {
      const held = holds.over(pool).length > 0;
      return h("li", { "data-key": pool, tabindex: "-1" },
        marks.of(pool, held),
        h("div", {}, link("pool", pool), h("p", { class: "muted small" }, plural(cores, "core"), held && [" ", state("held")])),
        stopButton(me, "pause", { kind: "pool", name: pool }));
    }),
    totals.size > POOLS_SHOWN && h("li", { "data-key": "more" }, h("a", { href: href(["pools"]) }, `And ${number(totals.size - POOLS_SHOWN)} more`)),
    h("li", { class: "key muted small", "data-key": "key" }, freeCore(), "Free", h("span", { class: "core held", "aria-hidden": "true" }), "Held"));
}
