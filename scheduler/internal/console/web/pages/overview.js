// The first page: the fleet in figures, what is stopped, and the nodes.

import { h } from "../lib/dom.js";
import { may } from "../lib/rights.js";
import { href } from "../lib/route.js";
import { number, sum } from "../lib/text.js";
import { heading, note, section, state } from "../parts/basics.js";
import { liftButton } from "../stop/buttons.js";
import { holdTable } from "../stop/holds.js";
import { receiptTable } from "../stop/receipts.js";
import { nodeMap } from "./nodemap.js";
import { poolList } from "./pools.js";

const HOLDS_SHOWN = 4;

/** @param {import("../shell.js").Visit} visit */
export function overviewPage(visit) {
  const { me } = visit;
  const title = me.tenant ? `Tenant ${me.tenant}` : "Fleet";
  const pools = may(me, "nodes") ? undefined : poolList(visit);
  const below = pools ? () => section("Pools", pools()) : nodeMap(visit);

  function draw() {
    const status = visit.status();
    return [
      heading(title),
      status && tiles(me, status, visit.servers()),
      status && status.unconfirmed_receipt_count > 0 && section("Unconfirmed stops",
        receiptTable("Unconfirmed stops", status.unconfirmed_receipts), more(status.unconfirmed_receipt_count - status.unconfirmed_receipts.length)),
      status && status.hold_count > 0 && section("Holds",
        holdTable("Holds", status.holds.slice(0, HOLDS_SHOWN), (hold) => liftButton(me, hold)), more(status.hold_count - HOLDS_SHOWN)),
      below(),
    ];
  }
  return { title, draw };
}

/** @param {number} count */
const more = (count) => count > 0 && note(h("a", { href: href(["stops"]) }, `And ${number(count)} more`));

/** @param {pb.Token} me @param {pb.FleetStatus} status @param {pb.ListServersResponse | undefined} servers */
function tiles(me, { sessions, partitions, gateways }, servers) {
  const { running = 0, paused = 0, parked = 0, pending = 0 } = sessions;
  const [cores, free] = [sum(partitions.map((p) => p.cores)), sum(partitions.map((p) => p.free_cores))];
  const nodes = partitions.flatMap((partition) => Object.entries(partition.nodes));
  const members = servers?.servers.map((server) => /** @type {[string, number]} */ ([["leader", "follower"].includes(server.state) ? "ready" : server.state, 1]));
  return h("dl", { class: "tiles", "data-key": "tiles" },
    tile("Sessions running", number(running), [paused > 0 && state("paused", `${number(paused)} paused`), parked > 0 && state("parked", `${number(parked)} parked`)]),
    tile("Sessions waiting", number(pending), pending > 0 && h("a", { href: href(["waiting"]) }, "See why")),
    may(me, "nodes") && [
      tile("Cores in use", fraction(cores - free, cores), h("progress", { "aria-label": "Cores in use", max: String(cores || 1), value: String(cores - free) })),
      readiness("Nodes ready", nodes),
      readiness("Gateways ready", Object.entries(gateways)),
      members && readiness("Servers ready", members, !servers?.quorum && state("failed", "no quorum")),
    ]);
}

/** @param {number} part @param {number} whole */
const fraction = (part, whole) => [number(part), " ", h("span", { class: "whole" }, `of ${number(whole)}`)];

/** @param {string} name @param {[string, number][]} counts Of states, which may repeat. @param {import("../lib/dom.js").Child} [alarm] */
function readiness(name, counts, alarm) {
  /** @param {string} word */
  const countOf = (word) => sum(counts.map(([other, count]) => (other === word ? count : 0)));
  const others = [...new Set(counts.map(([word]) => word))].filter((word) => word !== "ready").sort();
  return tile(name, fraction(countOf("ready"), sum(counts.map(([, count]) => count))), [alarm, others.map((word) => state(word, `${number(countOf(word))} ${word}`))]);
}

/** @param {string} name @param {import("../lib/dom.js").Child} figure @param {import("../lib/dom.js").Child} detail */
const tile = (name, figure, detail) => h("div", { class: "card tile", "data-key": name }, h("dt", {}, name), h("dd", { class: "figure" }, figure), h("dd", { class: "detail" }, detail));
