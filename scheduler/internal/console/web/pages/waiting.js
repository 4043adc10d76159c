// The sessions that wait for a node, and why.

import { call, messageOf } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { age, plural, sentence } from "../lib/text.js";
import { empty, heading, link, loaded, note, table } from "../parts/basics.js";
import { Cursor } from "../parts/paging.js";

/** Each explanation has the leader look at every node. */
const PAGE_SIZE = 15;
const PERIOD_MS = 5000;

/** @param {import("../shell.js").Visit} visit */
export function waitingPage(visit) {
  const cursor = new Cursor();
  const feed = visit.feed(async (signal) => {
    const page = await call("SessionService/ListSessions", { filter: { states: ["pending"] }, page_size: PAGE_SIZE, page_token: cursor.token }, signal);
    return { ...page, explanations: await Promise.all(page.sessions.map(({ id }) => explain(id, signal))) };
  }, PERIOD_MS);

  const draw = () => [
    heading("Waiting"),
    loaded(feed, ({ sessions, explanations, next_page_token: next }) => [
      sessions.length === 0 ? empty("No session is waiting.") : [
        note("Those that have waited longest come first."),
        table("Waiting sessions", ["Session", "Pool", "Waited", "Why"], sessions.map((session, i) => ({
          key: session.id,
          cells: [link("session", session.id), link("pool", session.pool), age(session.created_at), reasons(explanations[i])],
        }))),
      ],
      cursor.pager(next, "sessions", () => feed.refresh()),
    ]),
  ];
  return { title: "Waiting", draw };
}

/** A session that cannot be explained is still listed. @param {string} id @param {AbortSignal} signal @returns {Promise<pb.Explanation>} */
export const explain = (id, signal) => call("SessionService/ExplainSession", { id }, signal).catch((error) => ({ summary: messageOf(error), obstacles: [] }));

/** @param {pb.Explanation} explanation */
export function reasons({ summary, obstacles }) {
  const others = obstacles.filter(({ detail }) => !summary.includes(detail));
  return [
    h("p", {}, sentence(summary)),
    others.map(({ nodes, detail }) => h("p", { class: "muted small" }, nodes > 0 ? `${plural(nodes, "node")}: ${detail}` : detail)),
  ];
}
