// The buttons that pause, resume and revoke, for a token that may.

import { h } from "../lib/dom.js";
import { may, mayLift, scopeKinds } from "../lib/rights.js";
import { capital, scopeName } from "../lib/text.js";
import { askToStop } from "./ask.js";

/** @param {pb.Token} me @param {import("./ask.js").Action} action @param {pb.Scope} scope */
export function stopButton(me, action, scope) {
  const label = `${capital(action)} ${scopeName(scope)}`;
  // A tenant's buttons sit right above those of its first pool.
  const text = scope.kind === "tenant" ? `${capital(action)} tenant` : capital(action);
  return may(me, action) && scopeKinds(me).includes(scope.kind) &&
    h("button", { class: action, "data-key": label, "aria-label": label, onclick: () => askToStop(action, scope) }, text);
}

/** @param {pb.Token} me @param {pb.Hold} hold */
export const liftButton = (me, hold) => mayLift(me, hold) && stopButton(me, "resume", hold.scope);

/**
 * Pause stays on offer while the scope is held, since whoever placed that hold may lift it. Resume comes
 * first, so that the others do not move when it appears.
 * @param {pb.Token} me @param {pb.Scope} scope @param {pb.Hold[]} holds
 */
export function stopButtons(me, scope, holds) {
  const own = holds.find((hold) => hold.scope.kind === scope.kind && hold.scope.name === scope.name && mayLift(me, hold));
  return h("div", { class: "actions", "data-key": "actions" }, own && liftButton(me, own), stopButton(me, "pause", scope), stopButton(me, "revoke", scope));
}
