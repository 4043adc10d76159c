// Runs the console for one token: follows the address, and draws the page that it names.

import { frame } from "./frame.js";
import { ApiError, call } from "./lib/api.js";
import { closeDialogs } from "./lib/dialog.js";
import { h, patch } from "./lib/dom.js";
import { Feed, liveFeeds, refreshAll } from "./lib/feed.js";
import { may } from "./lib/rights.js";
import { currentRoute } from "./lib/route.js";
import { pageAt } from "./pages/index.js";

/**
 * What a page is given. It lasts until the address changes.
 * @typedef {object} Visit
 * @property {pb.Token} me
 * @property {URLSearchParams} query
 * @property {AbortSignal} signal
 * @property {() => pb.FleetStatus | undefined} status
 * @property {() => pb.ListServersResponse | undefined} servers
 * @property {<T>(load: (signal: AbortSignal) => Promise<T>, periodMs?: number) => Feed<T>} feed
 * @property {() => void} redraw
 */

/** @typedef {{ title: string, draw: () => import("./lib/dom.js").Child }} Page */

const SERVERS_PERIOD_MS = 10_000;

/**
 * @param {HTMLElement} root
 * @param {pb.Token} me
 * @returns {Promise<string>} Why it has ended, unless the user signed out.
 */
export function runShell(root, me) {
  const signedIn = new AbortController();
  const { signal } = signedIn;
  const status = may(me, "read") ? new Feed((cancel) => call("FleetService/GetFleetStatus", {}, cancel), signal, redraw) : undefined;
  const servers = may(me, "nodes") ? new Feed((cancel) => call("ServerService/ListServers", {}, cancel), signal, redraw, SERVERS_PERIOD_MS) : undefined;
  const [header, main] = [h("div", { class: "frame" }), h("main", { tabindex: "-1" })];
  let visiting = new AbortController();
  /** @type {Page} */
  let page;

  function drawFrame() {
    patch(header, frame(me, status?.value, servers?.value, () => signedIn.abort("")));
    main.classList.toggle("stale", liveFeeds().some((feed) => feed.stale));
  }

  function redraw() {
    const refused = liveFeeds().find(({ error }) => error instanceof ApiError && error.code === "unauthenticated");
    if (refused) return signedIn.abort(`You were signed out. ${refused.error?.message}`);
    drawFrame();
    patch(main, page.draw());
  }

  function navigate() {
    visiting.abort();
    visiting = new AbortController();
    const visit = AbortSignal.any([signal, visiting.signal]);
    const { path, query } = currentRoute();
    page = pageAt(path, {
      me, query, redraw, signal: visit,
      status: () => status?.value,
      servers: () => servers?.value,
      feed: (load, periodMs) => new Feed(load, visit, redraw, periodMs),
    });
    document.title = `${page.title} · Bulkhead`;
    closeDialogs();
    main.replaceChildren();
    redraw();
    scrollTo(0, 0);
    main.querySelector("h1")?.focus({ preventScroll: true });
  }

  root.replaceChildren(header, main);
  addEventListener("hashchange", navigate, { signal });
  document.addEventListener("visibilitychange", refreshAll, { signal });
  // A call that hangs changes nothing, and yet leaves the page stale.
  const ticker = setInterval(drawFrame, 1000);
  navigate();

  return new Promise((resolve) => signal.addEventListener("abort", () => {
    clearInterval(ticker);
    closeDialogs();
    resolve(signal.reason);
  }));
}
