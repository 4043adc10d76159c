// Which pools have passed a drill as they now are, and what recent drills came to.

import { call } from "../lib/api.js";
import { serverNow } from "../lib/clock.js";
import { h } from "../lib/dom.js";
import { poolName } from "../lib/text.js";
import { ago, code, empty, heading, link, loaded, note, section, state, table } from "../parts/basics.js";
import { Cursor, Slicer } from "../parts/paging.js";
import { reportReader } from "./report.js";

const POOLS_SHOWN = 20;
const RESULTS_SHOWN = 50;
const HISTORY_DAYS = 7;
const PERIOD_MS = 15_000;
/** A search by kind reads much of the trail. */
const HISTORY_PERIOD_MS = 60_000;

/** @param {import("../shell.js").Visit} visit */
export function drillsPage(visit) {
  const [slicer, cursor] = [new Slicer(), new Cursor()];
  /** @param {string[]} names @returns {ReturnType<typeof slicer.slice<string>>} */
  const slice = (names) => slicer.slice(names, POOLS_SHOWN, "pools", () => pools.refresh());
  const pools = visit.feed(async (signal) => {
    const fleet = await call("FleetService/GetFleet", {}, signal);
    const names = fleet.pools.toSorted((a, b) => Number(b.require_drill) - Number(a.require_drill)).map(poolName);
    return { names, statuses: await Promise.all(slice(names).shown.map((pool) => call("DrillService/GetDrillStatus", { pool }, signal))) };
  }, PERIOD_MS);
  const since = new Date(serverNow() - HISTORY_DAYS * 86_400_000);
  const results = visit.feed((signal) => call("AuditService/SearchAudit", { kind: "drill", since, page_size: RESULTS_SHOWN, page_token: cursor.token }, signal), HISTORY_PERIOD_MS);
  const report = reportReader(visit.redraw);

  const draw = () => [
    heading("Drills"),
    note("A pass holds until its pool's image or policy changes. An operator runs a drill with ", code("bulkhead drill --pool TENANT/POOL"), "."),
    section("Passes", loaded(pools, ({ names, statuses }) => [
      names.length > 0 ? table("Passes", ["Pool", "State", "Passed on"], statuses.map(statusRow)) : empty("There are no pools yet."),
      slice(names).pager,
    ])),
    section(`Results of the last ${HISTORY_DAYS} days`, loaded(results, ({ records, next_page_token: next }) => [
      records.length > 0 ? table("Results, oldest first", ["Pool", "Result", "By", "When"], records.map(resultRow)) : empty("No drill has passed or failed."),
      cursor.pager(next, "results", () => results.refresh()),
    ])),
    section("Read a report", report()),
  ];
  return { title: "Drills", draw };
}

/** @param {pb.DrillStatus} status */
function statusRow({ pool, required, passes }) {
  const lacking = required ? state("failed", "needs a pass to take sessions") : state("none", "no pass");
  return {
    key: pool,
    cells: [
      link("pool", pool), passes.length > 0 ? state("passed") : lacking,
      passes.map((pass) => h("p", {}, `${pass.runtime} with ${pass.isolation} isolation, by ${pass.recorded_by}, `, ago(pass.recorded_at))),
    ],
  };
}

/** @param {pb.AuditRecord} record */
const resultRow = ({ event }) => ({ key: event.time, cells: [link("pool", event.pool), state(event.outcome === "ok" ? "passed" : "failed"), event.who, ago(event.time)] });
