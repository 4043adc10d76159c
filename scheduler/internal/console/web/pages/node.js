// One node: its cores, its holds and its sessions.

import { call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { number } from "../lib/text.js";
import { facts, heading, loaded, section, state } from "../parts/basics.js";
import { coreMap, Marks, ownerList } from "../parts/cores.js";
import { liftButton, stopButtons } from "../stop/buttons.js";
import { Holds, holdTable } from "../stop/holds.js";
import { partitionOf } from "./nodemap.js";
import { LIVE_STATES, sessionList } from "./sessions.js";

/** @param {import("../shell.js").Visit} visit @param {string} name */
export function nodePage(visit, name) {
  const feed = visit.feed((signal) => Promise.all([
    call("NodeService/GetNode", { name }, signal), call("FleetService/GetFleet", {}, signal), Holds.load(signal),
  ]));
  const sessions = sessionList(visit, () => ({ node: name, states: LIVE_STATES }));
  const title = `Node ${name}`;

  const draw = () => [
    heading(title, feed.value && state(feed.value[0].state), stopButtons(visit.me, { kind: "node", name }, feed.value?.[2].all ?? [])),
    loaded(feed, ([node, fleet, holds]) => {
      const marks = new Marks(fleet.pools);
      const own = holds.all.filter((hold) => hold.node === name || hold.scope.kind === "node" && hold.scope.name === name);
      return [
        node.problem && h("p", { class: "banner warn" }, node.problem),
        h("div", { class: "card stack", "data-key": "node" },
          coreMap(node, marks, holds),
          ownerList([node], marks),
          nodeFacts(node)),
        own.length > 0 && section("Holds", holdTable("Holds", own, (hold) => liftButton(visit.me, hold))),
        section("Live sessions", sessions.draw()),
      ];
    }),
  ];
  return { title, draw };
}

/** @param {pb.Node} node */
const nodeFacts = (node) => facts({
  "Partition": partitionOf(node),
  "Claimed by": node.claimed_by,
  "Runtime": node.runtime,
  "Isolation": node.isolation,
  "Address": node.address,
  "Free cores": `${number(node.free_cores)} of ${number(node.cores)}`,
  "Free memory": `${number(node.free_memory_mib)} of ${number(node.memory_mib)} MiB`,
  "Sessions": number(node.sessions) + (node.parked_sessions > 0 ? `, ${number(node.parked_sessions)} of them parked` : ""),
  "Warm VMs": node.warm_vms > 0 && number(node.warm_vms),
});
