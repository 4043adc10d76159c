// The end of a session's log, as it is written. It is the guest's word.

import { messageOf, stream } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { code, note, problem } from "../parts/basics.js";

const MAX_CHARACTERS = 100_000;
/** A guest that floods its log gets no more redraws than this allows. */
const REDRAW_MS = 250;
/** Colours and the carriage returns of a terminal's line ends are dropped. Other controls are spelled out. */
// eslint-disable-next-line no-control-regex -- these are what it looks for
const DECORATION = /\x1b\[[\d;]*m|\r(?=\n)/g;

/** @param {import("../shell.js").Visit} visit @param {string} session */
export function outputPane({ signal, redraw }, session) {
  const decoder = new TextDecoder();
  let [text, offset, clipped, trouble, begun, ended, timer] = ["", 0, false, "", false, false, 0];

  function changed() {
    timer ||= setTimeout(() => {
      timer = 0;
      if (!signal.aborted) redraw();
    }, REDRAW_MS);
  }

  /** @param {pb.Output} output */
  function append(output) {
    const bytes = atob(output.data);
    if (Number(output.offset) > offset) [text, clipped] = ["", true];
    offset = Number(output.offset) + bytes.length;
    text += decoder.decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)), { stream: true });
    if (text.length > MAX_CHARACTERS) [text, clipped] = [text.slice(-MAX_CHARACTERS), true];
  }

  // Each attachment is an event in the audit trail, so one that breaks is not repeated unasked.
  async function follow() {
    [begun, trouble] = [true, ""];
    changed();
    try {
      for await (const event of stream("GuestService/AttachProcess", { session, process: "main", offset }, signal)) {
        if (event.output) append(event.output);
        changed();
      }
      ended = true;
    } catch (error) {
      trouble = messageOf(error);
    }
    changed();
  }

  return () => {
    if (!begun) void follow();
    return [
      clipped && note("This is the end of the log. ", code(`bulkhead session logs ${session}`), " has all that is kept."),
      h("div", { class: "output", role: "log", "aria-live": "off", "aria-label": "The guest's output", tabindex: "0", "data-key": "output" },
        h("pre", {}, text.replace(DECORATION, "") || h("span", { class: "muted" }, ended || trouble ? "No output." : "No output yet."))),
      problem(trouble && `The output is no longer being followed. ${trouble}`),
      trouble && h("div", { "data-key": "again" }, h("button", { onclick: follow }, "Follow again")),
    ];
  };
}
