// Run by TestConsole, against `bulkhead dev` with two nodes of one core each. Later tests build on earlier ones.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";

import { api, button, focused, inspect, newPage, origin, press, signIn, until, visit } from "./rig.js";

const MARKUP = `<img src=x onerror="document.title='owned'"><b>bold</b>`;
const POOL = "demo/default";
const scope = { kind: "pool", name: POOL };

const session = (id) => api("SessionService/GetSession", { id });
const reaches = (id, state) => until(`${id} is ${state}`, async () => (await session(id)).state === state);
const holds = async () => (await api("StopService/ListHolds", {})).holds;
const create = async (spec) => (await api("SessionService/CreateSessions", { sessions: [{ pool: POOL, command: ["sleep", "3600"], ...spec }] })).sessions[0].id;
const newToken = async (request) => (await api("TokenService/CreateToken", { name: request.role, ...request })).secret;
const sees = (within, text) => within.getByText(text).first().waitFor();
const stopButtons = (page) => page.getByRole("button", { name: /^(Pause|Resume|Revoke)\b/ });
const assertNoMarkup = async (page) => assert.equal(await page.locator("b, img[src=x]").count(), 0);

const hostile = await create({ node: "node-1", user: MARKUP, labels: { team: MARKUP }, command: ["sh", "-c", `printf '%s\\n\\342\\200\\256' "$0"; sleep 3600`, MARKUP] });
const quiet = await create({ node: "node-2" });
await Promise.all([reaches(hostile, "running"), reaches(quiet, "running")]);
const waiting = await create({});

test("by keyboard alone: sign in, pause a pool, see the receipt fill in, and resume", async (t) => {
  const page = await signIn(t);
  const dialog = page.getByRole("dialog");
  await page.getByRole("img", { name: `${POOL} has 1 core; 0 free` }).nth(1).waitFor();
  await inspect(page, "overview");
  await press(page.getByRole("link", { name: "Pools", exact: true }));

  const agent = Number(readFileSync(process.env.NODE_2_PID_FILE, "utf8"));
  process.kill(agent, "SIGSTOP");
  try {
    await press(button(page, `Pause pool ${POOL}`));
    await page.keyboard.insertText("incident 42");
    await page.keyboard.press("Enter");
    await sees(dialog, "Waiting for 1 of 3 to confirm");
    await sees(dialog, /^Deadline in \d+/);
    await dialog.getByRole("row", { name: "node node-2 1 unconfirmed" }).waitFor();
    await dialog.getByRole("row", { name: /node node-1 1 confirmed after/ }).waitFor();
    await inspect(page, "receipt");
  } finally {
    process.kill(agent, "SIGCONT");
  }
  await sees(dialog, "Confirmed by all 3");
  assert.equal((await session(quiet)).state, "paused");

  await page.keyboard.press("Escape");
  await sees(page.getByRole("row", { name: POOL }), "incident 42");
  await until("the focus is back on the button", () => focused(button(page, `Pause pool ${POOL}`)));
  await press(button(page, `Resume pool ${POOL}`));
  await sees(dialog, /\d sessions would run again/);
  await page.keyboard.press("Enter");
  await sees(dialog, "Confirmed by all 3");
  await button(page, `Resume pool ${POOL}`).waitFor({ state: "detached" });
  await press(button(dialog, "Close"));
  assert.ok(await focused(page.getByRole("row", { name: POOL })), "the focus is on the row whose button has gone");
  assert.equal((await session(quiet)).state, "running");
});

test("markup in names, reasons and guest output stays text", async (t) => {
  await api("StopService/Pause", { scope, reason: MARKUP });
  t.after(() => api("StopService/Resume", { scope }));
  const page = await signIn(t);
  await visit(page, `sessions/${hostile}`);
  await sees(page.getByRole("log"), `${MARKUP} \\u202e`);
  await sees(page, `team=${MARKUP}`);
  await page.getByRole("definition").getByText(MARKUP, { exact: true }).waitFor();
  await sees(page.getByRole("table", { name: "Holds" }), MARKUP);
  await sees(page.getByRole("table", { name: "Timeline" }), MARKUP);
  await sees(page.getByRole("table", { name: "Timeline" }), "session create");
  await assertNoMarkup(page);
  await inspect(page, "session");

  for (const path of ["overview", "pools", "stops", `nodes/${encodeURIComponent(MARKUP)}`]) {
    await visit(page, path);
    await sees(page.getByRole("main"), MARKUP);
    await assertNoMarkup(page);
  }
  page.removeAllListeners("console"); // The next line is meant to break the policy.
  await assert.rejects(page.evaluate((markup) => (document.body.innerHTML = markup), MARKUP), /TrustedHTML/);
});

test("each role is offered what it may do, and asks for nothing else", async (t) => {
  await api("StopService/Pause", { scope });
  t.after(() => api("StopService/Resume", { scope }));
  for (const [token, offers, seesNodes] of [
    [{ role: "auditor" }, [], true],
    [{ role: "on-call" }, ["Pause", "Resume"], true],
    [{ role: "harness", tenant: "demo", pools: [POOL] }, ["Pause"], false],
    [{ role: "tenant-admin", tenant: "demo" }, ["Pause", "Revoke"], false],
  ]) {
    await t.test(token.role, async (role) => {
      const page = await signIn(role, await newToken(token));
      const offered = new Set();
      for (const path of ["overview", "pools", "waiting", "approvals", "drills", "nodes/node-1", `sessions/${quiet}`]) {
        await visit(page, path);
        for (const text of await stopButtons(page).allTextContents()) offered.add(text.split(" ")[0]);
        if (path === "pools") assert.equal(await page.getByText("Tenant acme").count(), Number(!token.tenant));
        if (path.startsWith("nodes")) assert.equal(await page.getByRole("heading", { name: "Node node-1" }).count(), Number(seesNodes));
      }
      assert.deepEqual([...offered].sort(), offers);
      await visit(page, "stops");
      assert.equal(await stopButtons(page).count() > 0, offers.length > 0);
    });
  }
});

test("a stopper, which reads nothing, pauses by name", async (t) => {
  const page = await signIn(t, await newToken({ role: "stopper" }));
  t.after(() => api("StopService/Resume", { scope: { kind: "node", name: "node-1" } }));
  await page.getByLabel("Scope").selectOption("node");
  await page.getByLabel("Name", { exact: true }).fill("node-1");
  await page.keyboard.press("Enter");
  await press(button(page.getByRole("dialog"), "Pause"));
  await sees(page.getByRole("dialog"), "Confirmed by all 2");
  assert.equal((await session(hostile)).state, "paused");
});

test("a request waits until it is approved or denied", async (t) => {
  await api("ApprovalService/Supervise", { scope });
  t.after(() => api("ApprovalService/Unsupervise", { scope }));
  const asker = await newToken({ name: "asker", role: "operator" });
  const page = await signIn(t);
  for (const [decision, outcome] of [["Deny", /denied.*not now/], ["Approve", /^started$/]]) {
    await visit(page, "overview");
    const exec = api("GuestService/StartProcess", { session: quiet, command: ["echo", MARKUP] }, asker).then(() => "started", String);
    await until("it waits", async () => (await api("ApprovalService/ListApprovals", {})).approvals.length === 1);
    await visit(page, "approvals");
    await press(page.getByRole("button", { name: "Review" }));
    await sees(page.getByRole("dialog"), "<b>bold</b>");
    await assertNoMarkup(page);
    await page.getByLabel("Reason").fill("not now");
    if (decision === "Deny") await inspect(page, "approval");
    await press(button(page, decision));
    assert.match(await exec, outcome);
  }
});

test("a session says why it waits, and revoke needs the name", async (t) => {
  const page = await signIn(t);
  const dialog = page.getByRole("dialog");
  await visit(page, "waiting");
  await sees(page.getByRole("row", { name: waiting }), (await api("SessionService/ExplainSession", { id: waiting })).summary);

  await visit(page, "pools");
  await press(button(page, `Revoke pool ${POOL}`));
  await page.keyboard.insertText(POOL.slice(0, -1));
  await page.keyboard.press("Enter");
  await sees(dialog, "Nothing was revoked");
  assert.ok(await button(dialog, "Revoke").isDisabled());
  await inspect(page, "revoke");
  assert.deepEqual(await holds(), []);

  await page.keyboard.insertText(POOL.slice(-1));
  await page.keyboard.press("Enter");
  await sees(dialog, "Confirmed by all 3");
  await Promise.all([hostile, quiet, waiting].map((id) => reaches(id, "revoked")));
  await api("StopService/Resume", { scope });
});

test("a drill's result and its report are shown", async (t) => {
  const id = await create({ drill: true });
  await reaches(id, "running");
  // No drill is run: this report is made up, and only recorded for real.
  const objectives = [{ name: "host", start: "root", result: "breached", detail: MARKUP }];
  const { report } = await api("DrillService/RecordDrill", { report: { id: "made-up", pool: POOL, sessions: [id], objectives } });
  await until("the trail has it", async () => (await api("AuditService/SearchAudit", { kind: "drill" })).records.length > 0);

  const page = await signIn(t);
  await visit(page, "drills");
  await page.getByRole("row", { name: `${POOL} no pass` }).waitFor();
  await page.getByRole("row", { name: `${POOL} failed` }).waitFor();
  const choose = (buffer) => page.getByLabel("report.json").setInputFiles({ name: "report.json", mimeType: "application/json", buffer });
  await choose(Buffer.from('{"version": 1}'));
  await sees(page, "is not a drill's report");
  await choose(Buffer.from(report, "base64"));
  await page.getByRole("row", { name: `host root breached no ${MARKUP}` }).waitFor();
  await inspect(page, "drills");
});

test("it says when it is stale, sends a stop again safely, and signs out a revoked token", async (t) => {
  const page = await signIn(t, await newToken({ name: "leaver", role: "on-call" }));
  t.after(() => api("StopService/Resume", { scope: { kind: "fleet" } }));
  const dialog = page.getByRole("dialog");
  await visit(page, "overview");

  // The pause arrives, and then no answer does.
  await page.route("**/bulkhead.v1.*/*", async (route) => {
    if (route.request().url().endsWith("/Pause")) await api("StopService/Pause", route.request().postDataJSON(), route.request().headers().authorization.split(" ")[1]);
    await route.abort();
  });
  await press(button(page, "Pause fleet"));
  await page.keyboard.press("Enter");
  await sees(dialog, "Do not count on this pause");
  await sees(page, /^Stale: what you see is from/);
  await sees(page.locator("header"), "cannot be reached");
  await page.unrouteAll({ behavior: "wait" });
  await page.keyboard.press("Enter");
  await sees(dialog, /^Confirmed/);
  assert.equal((await holds()).length, 1);
  await page.keyboard.press("Escape");
  await sees(page, "The whole fleet is held");
  await sees(page, /^Live$/);

  await api("TokenService/RevokeToken", { name: "leaver" });
  await page.evaluate(() => (location.hash = "#/pools"));
  await sees(page, "You were signed out");
  assert.equal(await page.evaluate(() => sessionStorage.length), 0);
  await inspect(page, "signin");
});

test("a page of another origin is refused, even with a token", async (t) => {
  const elsewhere = createServer((_, response) => response.writeHead(200, { "Content-Type": "text/html" }).end("<title>Elsewhere</title>"));
  await new Promise((resolve) => elsewhere.listen(0, "127.0.0.1", resolve));
  t.after(() => elsewhere.close());
  const page = await newPage(t);
  await page.goto(`http://127.0.0.1:${elsewhere.address().port}/`);

  const pause = [`${origin}/bulkhead.v1.StopService/Pause`, {
    method: "POST", body: JSON.stringify({ scope }), headers: { "Authorization": `Bearer ${process.env.BULKHEAD_TOKEN}`, "Content-Type": "application/json" },
  }];
  await assert.rejects(page.evaluate((request) => fetch(...request), pause), /Failed to fetch/);
  assert.deepEqual(await holds(), []);

  // A link needs no leave from the browser, and GetBundle no token, so only the server can refuse this.
  const bundle = `${origin}/bulkhead.v1.IdentityService/GetBundle?connect=v1&encoding=json&message={}`;
  const follow = async (url) => (await Promise.all([page.waitForEvent("response"), page.evaluate((to) => location.assign(to), url)]))[0];
  assert.equal((await fetch(bundle)).status, 200);
  const refusal = await follow(bundle);
  assert.equal(refusal.status(), 403);
  assert.match(await refusal.text(), /another origin/);
});
