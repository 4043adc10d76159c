// The console's sections, and which page an address names.

import { may } from "../lib/rights.js";
import { empty, heading } from "../parts/basics.js";
import { approvalsPage } from "./approvals.js";
import { drillsPage } from "./drills.js";
import { nodePage } from "./node.js";
import { overviewPage } from "./overview.js";
import { poolsPage } from "./pools.js";
import { sessionPage } from "./session.js";
import { sessionsPage } from "./sessions.js";
import { stopsPage } from "./stops.js";
import { waitingPage } from "./waiting.js";

/** @import { Page, Visit } from "../shell.js" */

/**
 * @typedef {object} Section
 * @property {string} path
 * @property {string} title
 * @property {import("../lib/rights.js").Right} right
 * @property {(visit: Visit) => Page} open
 * @property {(status: pb.FleetStatus) => number} [count] How many things there want attention.
 */

/** @type {Section[]} */
const SECTIONS = [
  { path: "overview", title: "Overview", right: "read", open: overviewPage },
  { path: "pools", title: "Pools", right: "read", open: poolsPage },
  { path: "sessions", title: "Sessions", right: "read", open: sessionsPage },
  { path: "waiting", title: "Waiting", right: "read", open: waitingPage, count: (status) => status.sessions.pending },
  { path: "approvals", title: "Approvals", right: "approvals", open: approvalsPage, count: (status) => status.pending_approvals },
  { path: "stops", title: "Stops", right: "stops", open: stopsPage, count: (status) => status.hold_count },
  { path: "drills", title: "Drills", right: "read", open: drillsPage },
];

/** @param {pb.Token} me */
export const sectionsFor = (me) => SECTIONS.filter(({ right }) => may(me, right));

/** @param {string[]} path @param {Visit} visit @returns {Page} */
export function pageAt([first, name], visit) {
  const { me } = visit;
  if (first === "sessions" && name && may(me, "read")) return sessionPage(visit, name);
  if (first === "nodes" && name && may(me, "nodes")) return nodePage(visit, name);
  return sectionsFor(me).find(({ path }) => path === first || !first)?.open(visit) ?? {
    title: "Nothing here",
    draw: () => [heading("Nothing here"), empty(`There is no such page, or the ${me.role} token ${me.name} may not see it.`)],
  };
}
