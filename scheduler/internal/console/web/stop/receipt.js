// A stop's receipt, as it fills in.

import { call, messageOf } from "../lib/api.js";
import { Dialog } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { refreshAll } from "../lib/feed.js";
import { capital, dateAndTime, number, plural, scopeName, sum, timeLeft, timeOfDay } from "../lib/text.js";
import { code, facts, note, problem, state, table } from "../parts/basics.js";
import { Slicer } from "../parts/paging.js";
import { holdList } from "./holds.js";

const POLL_MS = 300;
const LATE_POLL_MS = 2000;
const PATIENCE_MS = 5000;
const PARTIES_SHOWN = 6;

/** @param {pb.Receipt} receipt It may be from a list, and so lack its parties. */
export function showReceipt(receipt) {
  const dialog = new Dialog(`${capital(receipt.action)} of ${scopeName(receipt.scope)}`);
  const slicer = new Slicer();
  let trouble = "";

  function draw() {
    const parties = receipt.parties.toSorted((a, b) => Number(a.confirmed) - Number(b.confirmed));
    const { shown, pager } = slicer.slice(parties, PARTIES_SHOWN, "parties", draw);
    dialog.show(h("div", { class: "stack" },
      verdict(receipt),
      problem(trouble && `This receipt is stale. ${trouble}`),
      warnings(receipt).map((text) => h("p", { class: "banner warn" }, text)),
      shown.length > 0 && table("Parties", ["Party", "Sessions", "Status"], shown.map(partyRow)),
      pager,
      summary(receipt),
      holdList("Lifted", receipt.lifted),
      holdList("Still held", receipt.remaining),
      holdList("Still supervised", receipt.supervisions),
      h("div", { class: "actions", "data-key": "actions" }, dialog.closeButton("Close"))));
  }

  async function follow() {
    const slow = setInterval(() => {
      trouble = "The server is slow to answer.";
      draw();
    }, PATIENCE_MS);
    try {
      [receipt, trouble] = [await call("StopService/GetReceipt", { id: receipt.id, wait: "0s" }, dialog.signal), ""];
    } catch (error) {
      trouble = messageOf(error);
    }
    clearInterval(slow);
    if (dialog.signal.aborted) return;
    draw();
    if (receipt.confirmed && !trouble) refreshAll();
    else setTimeout(follow, timeLeft(receipt.deadline) ? POLL_MS : LATE_POLL_MS);
  }

  draw();
  void follow();
}

/** @param {pb.Receipt} receipt */
function verdict({ action, confirmed, unconfirmed, parties, deadline, lifted, remaining }) {
  const left = timeLeft(deadline);
  const of = parties.length > 0 ? ` of ${number(parties.length)}` : "";
  let [tone, text] = left ? ["warn", `Waiting for ${number(unconfirmed)}${of} to confirm`] : ["bad", `Unconfirmed by ${number(unconfirmed)}${of}`];
  if (confirmed) [tone, text] = ["good", parties.length > 1 ? `Confirmed by all ${number(parties.length)}` : "Confirmed"];
  if (confirmed && action === "resume" && lifted.length === 0) [tone, text] = ["warn", "Nothing was lifted"];
  else if (confirmed && action === "resume" && remaining.length > 0) [tone, text] = ["warn", `${text}, but other holds remain`];
  return h("div", { class: `verdict ${tone}` },
    h("p", { id: "dialog-gist", role: "status" }, text),
    !confirmed && h("span", {}, left ? `Deadline in ${left}` : "The deadline has passed"),
    h("progress", { "aria-label": "Confirmations", max: String(parties.length || 1), value: String(confirmed ? parties.length || 1 : Math.max(0, parties.length - unconfirmed)) }));
}

/** Says what it means that some have not confirmed. @param {pb.Receipt} receipt */
function warnings({ action, parties, deadline }) {
  const owing = parties.filter((party) => !party.confirmed);
  const [nodes, gateways] = ["node", "gateway"].map((kind) => owing.some((party) => party.kind === kind));
  const spared = sum(owing.map((party) => party.keep_running));
  const waiting = timeLeft(deadline) !== "";
  /** @type {(string | false)[]} */
  let texts = [];
  if (action === "resume") {
    texts = [nodes && "Sessions on an unconfirmed node stay frozen until it is back in contact.", gateways && "An unconfirmed gateway may still refuse these sessions."];
  } else if (action === "pause" || action === "revoke") {
    texts = [
      nodes && (waiting
        ? "Sessions on an unconfirmed node may run until the deadline. By then its lease has ended and, if the host is honest, they are frozen."
        : "An unconfirmed node's lease has ended. If the host is honest, its sessions are frozen."),
      gateways && (waiting ? "An unconfirmed gateway may forward until the deadline." : "An unconfirmed gateway's lease has ended, so it no longer forwards for them."),
      spared > 0 && `${plural(spared, "session")} will NOT be frozen by the deadline, because of on_disconnect: keep_running. Run \`bulkhead node local pause\` as root on their hosts.`,
    ];
  }
  return texts.filter(Boolean);
}

/** @param {pb.Receipt} receipt */
function summary(receipt) {
  const { action, freed, rate } = receipt;
  return facts({
    "Sessions": number(receipt.sessions),
    "Let run": action === "resume" && number(freed) + (rate > 0 ? `, at ${number(rate)} a second` : ""),
    "Acknowledged": dateAndTime(receipt.acknowledged_at),
    // Rounding down would promise a stop sooner than the fleet does.
    "Deadline": timeOfDay(Date.parse(receipt.deadline) + 999),
    "By": receipt.who,
    "Reason": receipt.reason,
    "Evidence": receipt.keep_evidence && note("Asked for; see ", code("bulkhead evidence list")),
    "Nomad jobs": receipt.nomad_job_count > 0 && `${number(receipt.nomad_job_count)}, which a revoke stops and no resume starts`,
    "Receipt": code(receipt.id),
  });
}

/** @param {pb.Party} party */
function partyRow({ kind, name, sessions, confirmed, confirmed_after: after, removed }) {
  const status = confirmed
    ? [state("confirmed"), " ", h("span", { class: "whole-words muted small" }, `after ${number(Math.ceil(1000 * parseFloat(after ?? "0")))} ms`)]
    : state("unconfirmed", removed ? "unconfirmed, and removed" : "unconfirmed");
  const party = [h("span", { class: "muted" }, kind), " ", h("span", { class: "whole-words" }, name)];
  return { key: `${kind} ${name}`, cells: [party, kind === "node" && number(sessions), status] };
}
