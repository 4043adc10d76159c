// Sessions, a page at a time. The servers do the filtering.

import { call } from "../lib/api.js";
import { h, submitted } from "../lib/dom.js";
import { may } from "../lib/rights.js";
import { href, setFilter } from "../lib/route.js";
import { commandLine } from "../lib/text.js";
import { ago, empty, field, heading, link, loaded, state, table } from "../parts/basics.js";
import { choiceFilter } from "../parts/filters.js";
import { Cursor } from "../parts/paging.js";

/** @import { Visit } from "../shell.js" */

const PAGE_SIZE = 50;
const COMMAND_SHOWN = 200;
export const LIVE_STATES = ["pending", "starting", "running", "paused", "parked", "stopping"];
const STATES = [...LIVE_STATES, "exited", "failed", "revoked", "lost"];
const TEXT_FILTERS = { pool: "Pool", node: "Node", user: "User" };

/** @param {Visit} visit */
export function sessionsPage(visit) {
  const { query } = visit;
  const list = sessionList(visit, () => {
    const word = query.get("state");
    return { pool: query.get("pool"), node: query.get("node"), user: query.get("user"), states: word === "any" ? [] : word ? [word] : LIVE_STATES };
  });

  /** @param {FormData} form */
  function filter(form) {
    for (const name of Object.keys(TEXT_FILTERS)) setFilter(query, name, String(form.get(name)).trim());
    list.rewind();
  }

  const draw = () => [
    heading("Sessions"),
    h("div", { class: "filters", "data-key": "filters" },
      h("form", { class: "filters", onsubmit: submitted(filter) },
        choiceFilter("State", query, "state", { "": "live", "any": "any", ...Object.fromEntries(STATES.map((word) => [word, word])) }, list.rewind),
        Object.entries(TEXT_FILTERS).map(([name, label]) =>
          field(label, h("input", { name, value: query.get(name) ?? "", placeholder: name === "pool" && "tenant/name", spellcheck: "false" }))),
        h("button", {}, "Filter")),
      h("form", { class: "filters apart", onsubmit: submitted((form) => location.assign(href(["sessions", String(form.get("id")).trim()]))) },
        field("Session id", h("input", { name: "id", required: true, spellcheck: "false" })),
        h("button", {}, "Open"))),
    list.draw(),
  ];
  return { title: "Sessions", draw };
}

/** @param {Visit} visit @param {() => object} filter Returns a SessionFilter. */
export function sessionList({ me, feed }, filter) {
  const cursor = new Cursor();
  const page = feed((signal) => call("SessionService/ListSessions", { filter: filter(), page_size: PAGE_SIZE, page_token: cursor.token }, signal));

  /** @param {pb.Session} session */
  const row = (session) => ({
    key: session.id,
    cells: [
      link("session", session.id), state(session.state), session.pool, nodeOf(me, session),
      h("code", { class: "clipped" }, commandLine(session.command).slice(0, COMMAND_SHOWN)), ago(session.created_at),
    ],
  });

  return {
    /** Is for when the filter has changed, and so the old answer no longer applies. */
    rewind() {
      cursor.rewind();
      page.value = undefined;
      void page.refresh();
    },
    draw: () => loaded(page, ({ sessions, next_page_token: next }) => [
      sessions.length > 0 ? table("Sessions, oldest first", ["Session", "State", "Pool", "Node", "Command", "Created"], sessions.map(row)) : empty("No session matches."),
      cursor.pager(next, "sessions", () => page.refresh()),
    ]),
  };
}

/** @param {pb.Token} me @param {pb.Session} session */
export const nodeOf = (me, { node }) => (node && may(me, "nodes") ? link("node", node) : node);
