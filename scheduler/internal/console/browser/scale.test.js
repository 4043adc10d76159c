// Run by TestConsoleWithAThousandNodes, whose nodes are simulated. The node sim-0999 has sessions, and is silent.

import assert from "node:assert/strict";
import { test } from "node:test";

import { api, button, inspect, press, signIn, visit } from "./rig.js";

const MAX_ELEMENTS = 10_000;
const MAX_SESSIONS_LISTED = 50;

test("the console stays usable with 1,000 nodes and 100,000 sessions", async (t) => {
  const page = await signIn(t);
  const dialog = page.getByRole("dialog");
  const listed = [];
  page.on("request", (request) => request.url().endsWith("/ListSessions") && listed.push(request.postDataJSON().page_size));
  const timed = async (what, step) => {
    const began = performance.now();
    await step();
    const elements = await page.locator("*").count();
    t.diagnostic(`${what}: ${Math.round(performance.now() - began)} ms, ${elements} elements`);
    assert.ok(elements < MAX_ELEMENTS, `${what} has ${elements} elements`);
  };

  for (const path of ["pools", "sessions", "waiting", "nodes/sim-0500", "stops", "overview"]) await timed(path, () => visit(page, path));
  await page.getByText("100,000", { exact: true }).waitFor();
  await page.getByRole("listitem").filter({ hasText: "sim-0999" }).getByText("unreachable").waitFor();
  await inspect(page, "scale");
  await timed("finding a node", async () => {
    await page.getByLabel("Find a node").fill("sim-0742");
    await page.getByRole("link", { name: "sim-0742" }).waitFor();
  });

  await press(button(page, "Pause fleet"));
  await timed("pausing the fleet", async () => {
    await page.keyboard.press("Enter");
    await dialog.getByText(/^(Waiting for|Unconfirmed by) 1 of 1,001/).waitFor(); // One is the gateway.
  });
  assert.match(await dialog.getByRole("row").nth(1).innerText(), /sim-0999\s+100\s+unconfirmed/);
  await dialog.getByText("The deadline has passed").waitFor();
  await inspect(page, "scale-receipt");
  assert.equal((await api("FleetService/GetFleetStatus", {})).sessions.paused, 100_000);

  assert.ok(listed.length > 0 && listed.every((size) => size <= MAX_SESSIONS_LISTED), `pages of ${listed}`);
});
