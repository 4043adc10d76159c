// A headless Chromium, and the API, for the fleet that the environment names. internal/e2e starts that fleet.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync } from "node:fs";
import { createRequire } from "node:module";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

const tools = createRequire(new URL("../../../../.cache/console/", import.meta.url));
const { BULKHEAD_ADDR, BULKHEAD_TOKEN, BULKHEAD_CACERT, CHROMIUM, CONSOLE_SHOTS } = process.env;
/** Only ends a test that would otherwise hang. */
const PATIENCE_MS = Number(process.env.CONSOLE_PATIENCE_MS ?? 120_000);

export const origin = BULKHEAD_ADDR;

// The browser comes to trust the fleet's CA as docs/console.md says, and ignores no certificate error.
const home = mkdtempSync(join(tmpdir(), "bulkhead-browser-"));
const store = join(home, ".pki", "nssdb");
mkdirSync(store, { recursive: true });
execFileSync("certutil", ["-d", `sql:${store}`, "-A", "-t", "C,,", "-n", "Bulkhead", "-i", BULKHEAD_CACERT]);

const browser = await tools("playwright-core").chromium.launch({
  executablePath: CHROMIUM,
  env: { PATH: process.env.PATH, HOME: home },
  chromiumSandbox: process.getuid() !== 0,
  args: [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ],
});

after(async () => {
  await browser.close();
  rmSync(home, { recursive: true, force: true });
});

export async function api(procedure, request, token = BULKHEAD_TOKEN) {
  const response = await fetch(`${origin}/bulkhead.v1.${procedure}`, {
    method: "POST", body: JSON.stringify(request), headers: { "Authorization": `Bearer ${token}`, "Content-Type": "application/json" },
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(`${procedure}: ${answer.message}`);
  return answer;
}

export async function until(what, holds) {
  for (const giveUp = Date.now() + PATIENCE_MS; !await holds(); await sleep(50)) assert.ok(Date.now() < giveUp, `gave up waiting until ${what}`);
}

export async function newPage(t) {
  const context = await browser.newContext({ viewport: { width: 1280, height: 800 } });
  context.setDefaultTimeout(PATIENCE_MS);
  t.after(() => context.close());
  return context.newPage();
}

/**
 * Signs in by keyboard. The test then fails if the page throws, breaks its policy, asks another origin for anything,
 * puts the token in an address, keeps a cookie, or makes a call that its role may not.
 */
export async function signIn(t, token = BULKHEAD_TOKEN) {
  const faults = [];
  const page = await newPage(t);
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("console", (message) => /Content Security Policy|Trusted/.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => (!request.url().startsWith(`${origin}/`) || request.url().includes(token)) && faults.push(request.url()));
  page.on("response", (response) => (response.status() === 403 || response.headers()["set-cookie"]) && faults.push(`${response.status()} for ${response.url()}`));
  t.after(() => assert.deepEqual(faults, []));

  await page.goto(origin);
  await page.getByLabel("Token").waitFor();
  await page.keyboard.insertText(token);
  await page.keyboard.press("Enter");
  await page.getByRole("navigation").waitFor({ state: "attached" });
  assert.deepEqual(await page.context().cookies(), []);
  return page;
}

export const button = (within, name) => within.getByRole("button", { name, exact: true });

export const focused = (locator) => locator.evaluate((element) => element === document.activeElement);

/** Reaches a control with Tab alone, and presses Enter. */
export async function press(control) {
  const { keyboard } = control.page();
  await control.waitFor();
  const behind = await control.evaluate((element) => element.compareDocumentPosition(document.activeElement) & Node.DOCUMENT_POSITION_FOLLOWING);
  for (let presses = 0; !await focused(control); presses++) {
    assert.ok(presses < 100, `Tab does not reach ${control}`);
    await keyboard.press(behind ? "Shift+Tab" : "Tab");
  }
  await keyboard.press("Enter");
}

/** Goes to a page of the console, and waits until all of it has loaded. */
export async function visit(page, path) {
  await page.evaluate((hash) => location.hash === hash || new Promise((resolve) => {
    addEventListener("hashchange", resolve, { once: true });
    location.hash = hash;
  }), `#/${path}`);
  await page.getByText("Loading…").first().waitFor({ state: "detached" });
}

/** Checks what is on show for labels, contrast and sideways scrolling: wide in the light, and narrow in the dark. */
export async function inspect(page, name) {
  if (!await page.evaluate(() => "axe" in window)) await page.evaluate(tools("axe-core").source);
  for (const [colorScheme, width] of [["dark", 360], ["light", 1280]]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 800 });
    const faults = await page.evaluate(async () => {
      const { violations } = await window.axe.run({ runOnly: ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa"], resultTypes: ["violations"], preload: false });
      const overflowing = [document.documentElement, ...document.querySelectorAll("dialog")].filter((box) => box.scrollWidth > box.clientWidth);
      return [...violations.map(({ help, nodes }) => `${help}: ${nodes[0].html}`), ...overflowing.map((box) => `${box.tagName} scrolls sideways`)];
    });
    if (CONSOLE_SHOTS) await page.screenshot({ path: join(CONSOLE_SHOTS, `${name}-${colorScheme}.png`), fullPage: await page.getByRole("dialog").count() === 0, caret: "initial" });
    assert.deepEqual(faults, [], `${name}, ${colorScheme} at ${width}px`);
  }
}
