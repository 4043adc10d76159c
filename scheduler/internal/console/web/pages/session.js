// One session: what it is, what holds it, its output and its timeline.

import { ApiError, call } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { may } from "../lib/rights.js";
import { commandLine, dateAndTime, number, plural } from "../lib/text.js";
import { code, empty, facts, heading, link, loaded, note, section, state } from "../parts/basics.js";
import { liftButton, stopButtons } from "../stop/buttons.js";
import { holdTable } from "../stop/holds.js";
import { outputPane } from "./output.js";
import { nodeOf } from "./sessions.js";
import { timeline } from "./timeline.js";
import { explain, reasons } from "./waiting.js";

/** @param {string} id @param {AbortSignal} signal */
async function load(id, signal) {
  try {
    const session = await call("SessionService/GetSession", { id }, signal);
    return { session, explanation: session.state === "pending" || session.waking ? await explain(id, signal) : undefined };
  } catch (error) {
    if (error instanceof ApiError && error.code === "not_found") return {};
    throw error;
  }
}

/** @param {import("../shell.js").Visit} visit @param {string} id */
export function sessionPage(visit, id) {
  const { me } = visit;
  const feed = visit.feed((signal) => load(id, signal));
  const output = may(me, "output") ? outputPane(visit, id) : () => note(`The role ${me.role} may not read a session's output.`);
  const events = timeline(visit, id);
  const title = `Session ${id}`;

  function draw() {
    const { session, explanation } = feed.value ?? {};
    const holds = [...session?.holds ?? [], ...session?.supervisions ?? []];
    return [
      heading(title, session && [state(session.state), !session.ended_at && stopButtons(me, { kind: "session", name: id }, holds)]),
      loaded(feed, () => (session
        ? h("div", { class: "card", "data-key": "facts" }, sessionFacts(me, session))
        : empty("There is no such session. One that ended a while ago has been pruned, but may still have a timeline."))),
      explanation && section("Why it waits", h("div", { class: "card" }, reasons(explanation))),
      holds.length > 0 && section("Holds", holdTable("Holds", holds, (hold) => liftButton(me, hold))),
      session && section("Output", output()),
      section("Timeline", events(session)),
    ];
  }
  return { title, draw };
}

/** @param {pb.Token} me @param {pb.Session} session */
const sessionFacts = (me, session) => facts({
  "Pool": link("pool", session.pool),
  "Node": nodeOf(me, session),
  "Runs on": session.cpus.map((cpu) => `cpu${cpu}`).join(", "),
  "Size": `${plural(session.vcpus, "vCPU")} · ${number(session.memory_mib)} MiB`,
  "Isolation": session.isolation,
  "Image": session.image,
  "User": session.user,
  "Group": session.group,
  "Labels": Object.keys(session.labels).length > 0 && Object.entries(session.labels).map(([name, value]) => h("p", {}, `${name}=${value}`)),
  "Created": dateAndTime(session.created_at),
  "Ended": session.ended_at && dateAndTime(session.ended_at),
  "Exit code": session.exit_code?.toString(),
  "Reason": session.reason,
  "Evidence": session.evidence,
  "Command": session.command.length > 0 && code(commandLine(session.command)),
});
