// All holds and receipts, and a form that stops anything by its name. A token that cannot read has only the form.

import { call } from "../lib/api.js";
import { edited, h } from "../lib/dom.js";
import { may, scopeKinds } from "../lib/rights.js";
import { capital, number } from "../lib/text.js";
import { empty, field, heading, loaded, note, section } from "../parts/basics.js";
import { Cursor, Slicer } from "../parts/paging.js";
import { askToStop } from "../stop/ask.js";
import { liftButton } from "../stop/buttons.js";
import { Holds, holdTable } from "../stop/holds.js";
import { receiptTable } from "../stop/receipts.js";

/** @import { Visit } from "../shell.js" */

const PAGE_SIZE = 20;
const ACTIONS = /** @type {const} */ (["pause", "resume", "revoke"]);

/** @param {Visit} visit */
export function stopsPage(visit) {
  const { me } = visit;
  const parts = [...(may(me, "pause") ? [byName] : []), ...(may(me, "read") ? [allHolds, allReceipts] : [])].map((part) => part(visit));
  const draw = () => [
    heading("Stops"),
    me.state === "suspended" && h("p", { class: "banner warn" }, "A restore has suspended this token. Until an operator confirms it, it can only pause."),
    parts.map((part) => part()),
  ];
  return { title: "Stops", draw };
}

/** @param {Visit} visit */
function byName({ me, redraw }) {
  let kind = "pool";

  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    const form = new FormData(/** @type {HTMLFormElement} */ (event.currentTarget), /** @type {SubmitEvent} */ (event).submitter);
    askToStop(/** @type {import("../stop/ask.js").Action} */ (form.get("action")), { kind, name: String(form.get("name") ?? "").trim() });
  }

  /** @param {string} value */
  function choose(value) {
    kind = value;
    redraw();
  }

  return () => section("Stop by name", h("form", { class: "filters", onsubmit: submit },
    field("Scope", h("select", { onchange: edited(choose) }, scopeKinds(me).map((value) => h("option", { selected: value === kind }, value)))),
    field("Name", h("input", { name: "name", required: true, disabled: kind === "fleet", placeholder: kind === "pool" && "tenant/name", spellcheck: "false" })),
    ACTIONS.map((action) => may(me, action) && h("button", { class: action, name: "action", value: action }, capital(action)))));
}

/** @param {Visit} visit */
function allHolds(visit) {
  const [feed, slicer] = [visit.feed(Holds.load), new Slicer()];
  return () => section("Holds", loaded(feed, (own) => {
    const { all, whole } = own.withWider(visit);
    const { shown, pager } = slicer.slice(all, PAGE_SIZE, "holds", visit.redraw);
    return [
      !whole && note(`These are only the oldest ${number(all.length)}.`),
      all.length > 0 ? holdTable("Holds", shown, (hold) => liftButton(visit.me, hold)) : empty("Nothing is held."),
      pager,
    ];
  }));
}

/** @param {Visit} visit */
function allReceipts(visit) {
  const cursor = new Cursor();
  const feed = visit.feed((signal) => call("StopService/ListReceipts", { page_size: PAGE_SIZE, page_token: cursor.token }, signal));
  return () => section("Receipts", loaded(feed, ({ receipts, next_page_token: next }) => [
    receipts.length > 0 ? receiptTable("Receipts, newest first", receipts) : empty("Nothing has been stopped."),
    cursor.pager(next, "receipts", () => feed.refresh()),
  ]));
}
