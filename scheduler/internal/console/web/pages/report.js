// Shows a drill's report.json from the operator's disk. The servers keep only its outcome.

import { h } from "../lib/dom.js";
import { dateAndTime, sentence } from "../lib/text.js";
import { code, facts, field, note, problem, state, table } from "../parts/basics.js";

const VERSION = 1;
const MAX_BYTES = 8 << 20;

/** @param {() => void} redraw */
export function reportReader(redraw) {
  /** @type {pb.DrillReport | undefined} */
  let report;
  let trouble = "";

  /** @param {Event} event */
  async function open(event) {
    const file = /** @type {HTMLInputElement} */ (event.currentTarget).files?.[0];
    try {
      [report, trouble] = [file && await read(file), ""];
    } catch {
      [report, trouble] = [undefined, `${file?.name} is not a drill's report of version ${VERSION}. Choose the report.json of an evidence package.`];
    }
    redraw();
  }

  return () => [
    note("Each objective's result is in the drill's evidence package. The file stays in this browser, which does not check its signature: ", code("bulkhead drill verify"), " does."),
    h("div", { class: "filters", "data-key": "file" }, field("report.json", h("input", { type: "file", accept: ".json", onchange: open }))),
    problem(trouble),
    report && drawReport(report),
  ];
}

/** @param {File} file @returns {Promise<pb.DrillReport>} */
async function read(file) {
  const report = JSON.parse(await file.slice(0, MAX_BYTES).text());
  if (report.version !== VERSION) throw new Error("another version");
  drawReport(report); // A file that is not shaped like a report fails here, and not in every redraw.
  return report;
}

/** @param {pb.DrillReport} report */
const drawReport = (report) => [
  h("div", { class: "card", "data-key": "report" }, facts({
    "Outcome": state(report.outcome), "Pool": report.pool, "Node": report.node, "Runtime": report.runtime,
    "Isolation": report.isolation, "Recorded": dateAndTime(report.recorded_at),
  })),
  report.warnings.map((warning) => h("p", { class: "banner warn" }, sentence(warning))),
  table("Objectives", ["Objective", "From", "Result", "Detected", "Detail"], [...report.objectives, ...report.cases].map(({ name, start, result, detected, detail }) => ({
    key: `${name} ${start}`, cells: [name, start, state(result, result.replace("_", " ")), detected ? "yes" : "no", detail],
  }))),
];
