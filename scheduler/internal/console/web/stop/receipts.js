// A list of receipts, each of which opens.

import { h } from "../lib/dom.js";
import { capital, number, scopeName } from "../lib/text.js";
import { ago, state, table } from "../parts/basics.js";
import { showReceipt } from "./receipt.js";

/** @param {string} label @param {pb.Receipt[]} receipts */
export function receiptTable(label, receipts) {
  return table(label, ["Stop", "Status", "Reason", "By", "When", "Actions"], receipts.map((receipt) => {
    const stop = `${capital(receipt.action)} of ${scopeName(receipt.scope)}`;
    return {
      key: receipt.id,
      cells: [
        stop,
        receipt.confirmed ? state("confirmed") : state("unconfirmed", `unconfirmed by ${number(receipt.unconfirmed)}`),
        receipt.reason, receipt.who, ago(receipt.acknowledged_at),
        h("button", { "aria-label": `Receipt: ${stop}`, onclick: () => showReceipt(receipt) }, "Receipt"),
      ],
    };
  }));
}
