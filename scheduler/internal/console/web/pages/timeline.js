// What was seen of one session, from the audit trail.

import { call } from "../lib/api.js";
import { serverNow } from "../lib/clock.js";
import { h } from "../lib/dom.js";
import { scopeName } from "../lib/text.js";
import { empty, loaded, state, table } from "../parts/basics.js";
import { choiceFilter } from "../parts/filters.js";
import { Cursor } from "../parts/paging.js";

const PAGE_SIZE = 100;
const RECEIPTS_SEARCHED = 200;
const PERIOD_MS = 5000;
const RECENT_MS = 5 * 60_000;

/** @param {import("../shell.js").Visit} visit @param {string} id */
export function timeline({ query, feed }, id) {
  const cursor = new Cursor();
  /** When the page before ended, by the token that follows it. @type {Map<string, number>} */
  const starts = new Map();

  const page = feed(async (signal) => {
    const [token, denied] = [cursor.token, query.get("show") === "denied"];
    const since = query.get("show") === "recent" ? serverNow() - RECENT_MS : 0;
    const [{ records, next_page_token: next }, { receipts }] = await Promise.all([
      call("AuditService/SearchAudit", { session: id, denied, since: since ? new Date(since) : null, page_size: PAGE_SIZE, page_token: token }, signal),
      call("StopService/ListReceipts", { page_size: RECEIPTS_SEARCHED }, signal),
    ]);
    const [from, to] = [starts.get(token) ?? since, next ? timeOf(records[records.length - 1]) : Infinity];
    if (next) starts.set(next, to);
    return { records, next, receipts: receipts.filter(({ acknowledged_at: at }) => !denied && Date.parse(at) > from && Date.parse(at) <= to) };
  }, PERIOD_MS);

  function filtered() {
    cursor.rewind();
    void page.refresh();
  }

  return (/** @type {pb.Session | undefined} */ session) => [
    h("div", { class: "filters", "data-key": "filters" },
      choiceFilter("Show", query, "show", { "": "Everything", "recent": "The last 5 minutes", "denied": "What was denied" }, filtered)),
    loaded(page, ({ records, receipts, next }) => {
      const stops = receipts.filter((receipt) => session && covers(receipt, session)).map(asRecord);
      const rows = [...records, ...stops].sort((a, b) => timeOf(a) - timeOf(b)).map(row);
      return [
        rows.length > 0 ? table("Timeline", ["Time", "Event", "Outcome", "What", "Seen by"], rows) : empty("No events."),
        cursor.pager(next, "events", () => page.refresh()),
      ];
    }),
  ];
}

/** @param {pb.AuditRecord} record */
const timeOf = (record) => Date.parse(record.event.time);

/** A stop of a wider scope does not name the session, and so is not among its events. @param {pb.Receipt} receipt @param {pb.Session} session */
function covers({ scope, acknowledged_at: at }, session) {
  /** @type {Record<string, string>} */
  const names = { fleet: "", tenant: session.tenant, pool: session.pool, node: session.node };
  const began = scope.kind === "node" ? session.started_at : session.created_at;
  return names[scope.kind] === scope.name && Date.parse(at) >= Date.parse(began ?? "") && !(Date.parse(at) > Date.parse(session.ended_at ?? ""));
}

/** @param {pb.Receipt} receipt @returns {pb.AuditRecord} */
const asRecord = ({ acknowledged_at: time, action, scope, who, reason }) => ({
  producer: "server",
  event: { time, kind: "stop", action, outcome: "ok", subject: scopeName(scope), who, reason, pool: "", rule: "", details: {}, count: "0" },
});

/** Each value has an element of its own, so that a guest's text cannot pass for another fact. @param {pb.AuditRecord} record */
function row({ producer, event }) {
  const { who, rule, reason, count, time } = event;
  const details = [...Object.entries({ who, rule, reason, count: count === "0" ? "" : count }), ...Object.entries(event.details)];
  return {
    key: `${producer} ${time} ${event.action}`,
    cells: [
      h("time", { datetime: time, title: time }, new Date(time).toISOString().slice(11, 23)),
      `${event.kind} ${event.action}`,
      state(event.outcome),
      (event.subject || details.some(([, value]) => value)) && h("div", { class: "pairs" },
        event.subject && h("code", {}, event.subject),
        details.map(([name, value]) => value && h("span", { class: "pair" }, h("span", { class: "muted" }, name), " ", value))),
      producer.split("/", 2).join(" "),
    ],
  };
}
