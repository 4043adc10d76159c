// The dialog that comes before a pause, a resume or a revoke, and sends it.

import { ApiError, call, hasToken, messageOf } from "../lib/api.js";
import { Dialog } from "../lib/dialog.js";
import { edited, h, submitted } from "../lib/dom.js";
import { refreshAll } from "../lib/feed.js";
import { capital, plural, scopeName } from "../lib/text.js";
import { field, note, problem } from "../parts/basics.js";
import { holdList } from "./holds.js";
import { showReceipt } from "./receipt.js";

/** @typedef {keyof typeof PROCEDURES} Action */

const PROCEDURES = /** @type {const} */ ({ pause: "StopService/Pause", resume: "StopService/Resume", revoke: "StopService/Revoke" });

/** @param {Action} action @param {pb.Scope} scope */
export function askToStop(action, scope) {
  const title = `${capital(action)} ${scopeName(scope)}`;
  const name = scope.name || scope.kind;
  let dialog = new Dialog(title);
  let [typed, trouble, sending] = ["", "", false];
  /** @type {pb.Receipt | undefined} */
  let preview;
  // With one key, however the form is edited, sending again after an outage neither places a second hold nor lifts a later one.
  const key = crypto.randomUUID();
  const ready = () => !sending && (action !== "revoke" || typed.trim() === name);

  /** @param {FormData} form */
  async function send(form) {
    if (!ready()) {
      if (!sending) trouble = `Nothing was revoked. Type ${name} first.`;
      return draw();
    }
    const request = { scope, reason: form.get("reason"), rate: Number(form.get("rate")), keep_evidence: form.has("keep"), wait: "0s" };
    [sending, trouble] = [true, ""];
    draw();
    // The outcome is shown even if the dialog has been closed, since that took nothing back.
    try {
      const receipt = await call(PROCEDURES[action], { ...request, idempotency_key: key });
      if (hasToken()) showReceipt(receipt);
    } catch (error) {
      const inDoubt = error instanceof ApiError && error.passing;
      [sending, trouble] = [false, messageOf(error) + (inDoubt ? ` Do not count on this ${action}. It is safe to send again.` : "")];
      if (dialog.signal.aborted && hasToken()) [dialog, typed] = [new Dialog(title), ""];
      draw();
    }
    refreshAll();
  }

  /** @param {string} text */
  function type(text) {
    [typed, trouble] = [text, ""];
    draw();
  }

  function draw() {
    dialog.show(h("form", { class: "stack", onsubmit: submitted(send) },
      h("div", { id: "dialog-gist", class: "stack" }, consequences(action, scope, preview)),
      action === "revoke" && field(`Type ${name} to confirm`, h("input", { autofocus: true, autocomplete: "off", autocapitalize: "none", spellcheck: "false", oninput: edited(type) })),
      field("Reason (optional)", h("input", { name: "reason", autofocus: action !== "revoke", autocomplete: "off", maxlength: "512" })),
      action === "resume" && field("Sessions a second (optional; all at once if empty)", h("input", { name: "rate", type: "number", min: "1", max: "1000000" })),
      action === "revoke" && scope.kind !== "node" && h("label", { class: "check" }, h("input", { name: "keep", type: "checkbox" }), "Keep each VM's disk and memory as evidence"),
      problem(trouble),
      h("div", { class: "actions", "data-key": "actions" },
        dialog.closeButton(sending ? "Close" : "Cancel"),
        h("button", { class: `primary ${action}`, "aria-disabled": String(!ready()) }, sending ? "Sending…" : capital(action)))));
  }

  draw();
  if (action === "resume") {
    call("StopService/Resume", { scope, dry_run: true }, dialog.signal)
      .then((answer) => (preview = answer), (error) => (trouble = messageOf(error)))
      .then(draw);
  }
}

/** @param {Action} action @param {pb.Scope} scope @param {pb.Receipt | undefined} preview */
function consequences(action, scope, preview) {
  const sessions = scope.kind === "session" ? "The session" : "Every session in it";
  if (action === "pause") return note(`${sessions} freezes and loses its network, and nothing new starts. Nothing is lost, and you can resume.`);
  if (action === "revoke") {
    return h("p", { class: "banner bad" }, h("strong", {}, "This cannot be undone. "), `${sessions} is destroyed.`,
      scope.kind === "node" ? " The node is banned from the fleet." : scope.kind !== "session" && " Nothing new starts there until you resume.");
  }
  if (!preview) return note("Asking what this would lift…");
  return [
    note(preview.lifted.length > 0 ? `${plural(preview.freed, "session")} would run again.` : "It has no hold of its own that this token may lift."),
    holdList("Would lift", preview.lifted),
    holdList("Would still be held", preview.remaining),
  ];
}
