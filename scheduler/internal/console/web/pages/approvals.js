// The requests that wait for a person. One is decided only in a dialog that shows all of it.

import { call, messageOf } from "../lib/api.js";
import { Dialog } from "../lib/dialog.js";
import { edited, h } from "../lib/dom.js";
import { refreshAll } from "../lib/feed.js";
import { may } from "../lib/rights.js";
import { commandLine, plural, timeLeft, timeOfDay } from "../lib/text.js";
import { code, empty, facts, field, heading, link, loaded, note, problem, table } from "../parts/basics.js";
import { Cursor } from "../parts/paging.js";

const PAGE_SIZE = 25;
const PERIOD_MS = 2000;

/** @param {import("../shell.js").Visit} visit */
export function approvalsPage({ me, feed, redraw }) {
  const cursor = new Cursor();
  const page = feed((signal) => call("ApprovalService/ListApprovals", { page_size: PAGE_SIZE, page_token: cursor.token }, signal), PERIOD_MS);
  let decided = "";

  /** @param {string} outcome */
  function announce(outcome) {
    decided = outcome;
    redraw();
  }

  /** @param {pb.Approval} approval */
  const row = (approval) => ({
    key: approval.id,
    cells: [
      h("code", { class: "clipped" }, gist(approval)), link("session", approval.session), approval.pool, timeLeft(approval.expires_at) || "now",
      h("button", { "aria-label": `Review ${approval.id}`, onclick: () => review(me, approval, announce) }, "Review"),
    ],
  });

  const draw = () => [
    heading("Approvals"),
    h("p", { role: "status", class: "outcome", "data-key": "decided" }, decided),
    loaded(page, ({ approvals, next_page_token: next }) => [
      approvals.length > 0
        ? table("Requests, oldest first", ["Request", "Session", "Pool", "Expires in", "Actions"], approvals.map(row))
        : empty("Nothing waits for a decision. Requests come from a pool after ", code("bulkhead pool supervise"), "."),
      cursor.pager(next, "requests", () => page.refresh()),
    ]),
  ];
  return { title: "Approvals", draw };
}

/** @param {pb.Approval} approval */
function gist({ exec, input, call: toolCall }) {
  if (toolCall) return `${toolCall.method} ${toolCall.host}${toolCall.path}`;
  return exec ? `exec ${commandLine(exec.command)}` : `input to ${input?.process}`;
}

/** @param {pb.Token} me @param {pb.Approval} approval @param {(outcome: string) => void} announce */
function review(me, approval, announce) {
  const dialog = new Dialog(`Request ${approval.id}`);
  const own = approval.asked_by === me.name;
  let [reason, trouble, sending] = ["", "", false];

  /** @param {"ApprovalService/Approve" | "ApprovalService/Deny"} procedure @param {string} outcome */
  const decide = (procedure, outcome) => async () => {
    if (sending) return;
    [sending, trouble] = [true, ""];
    draw();
    try {
      await call(procedure, { id: approval.id, reason });
      dialog.close();
      announce(`${outcome} request ${approval.id}.`);
    } catch (error) {
      [sending, trouble] = [false, messageOf(error)];
      if (dialog.signal.aborted) announce(trouble);
      draw();
    }
    refreshAll();
  };

  // There is no form, so that Enter in the reason decides nothing.
  function draw() {
    dialog.show(h("div", { class: "stack" },
      requestFacts(approval),
      may(me, "decide") && field("Reason (optional; whoever asked is told)", h("input", { autocomplete: "off", oninput: edited((text) => (reason = text)) })),
      own && note("This token asked, so it cannot approve."),
      problem(trouble),
      h("div", { class: "actions", "data-key": "actions" },
        dialog.closeButton("Close"),
        may(me, "decide") && [
          h("button", { class: "revoke", "aria-disabled": String(sending), onclick: decide("ApprovalService/Deny", "Denied") }, "Deny"),
          !own && h("button", { class: "primary", "aria-disabled": String(sending), onclick: decide("ApprovalService/Approve", "Approved") }, "Approve"),
        ])));
  }
  draw();
}

/** @param {string[] | undefined} texts */
const lines = (texts) => Boolean(texts?.length) && texts?.map((text) => h("p", {}, code(text)));

/** @param {pb.Payload | undefined} payload */
const preview = (payload) => payload && [
  h("pre", {}, payload.preview),
  payload.unshown > 0 && h("p", { class: "banner warn" }, `The last ${plural(payload.unshown, "byte")} cannot be shown, and would be sent too.`),
  h("p", { class: "muted small" }, `${plural(payload.size, "byte")}, SHA-256 ${payload.sha256}`),
];

/** @param {pb.Approval} approval */
const requestFacts = ({ exec, input, call: toolCall, ...approval }) => facts({
  "Session": approval.session,
  "Pool": approval.pool,
  "Acts for": approval.user,
  "Asked by": approval.asked_by || "the session itself",
  "Expires": timeOfDay(approval.expires_at),
  "Command": exec && code(commandLine(exec.command)),
  "Environment": lines(exec?.env),
  "Directory": exec?.workdir,
  "Unix user": exec?.unix_user,
  "With": [exec?.stdin && "standard input", exec?.terminal && "a terminal"].filter(Boolean).join(" and "),
  "Killed after": exec?.timeout,
  "Output": exec?.drop_unread && "Dropped while nobody reads it",
  "Input to": input?.process,
  "Position": input && (input.append ? "After all earlier input"
    : h("p", { class: "banner warn" }, `At offset ${input.offset}. What was already written there is dropped from the start of this input.`)),
  "Input": preview(input?.data),
  "Tool": toolCall && `${toolCall.destination}/${toolCall.tool}`,
  "Request": toolCall && code(`${toolCall.method} ${toolCall.host}${toolCall.path}`),
  "Query": toolCall?.query && code(toolCall.query),
  "Headers": lines(toolCall?.headers),
  "Body": preview(toolCall?.body),
});
