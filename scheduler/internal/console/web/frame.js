// What surrounds every page: who is signed in, the sections, the one button, and whether to believe the rest.

import { ApiError } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { liveFeeds } from "./lib/feed.js";
import { may, widestScope } from "./lib/rights.js";
import { currentRoute, href } from "./lib/route.js";
import { number, timeOfDay } from "./lib/text.js";
import { sectionsFor } from "./pages/index.js";
import { askToStop } from "./stop/ask.js";

/**
 * @param {pb.Token} me
 * @param {pb.FleetStatus | undefined} status
 * @param {pb.ListServersResponse | undefined} servers
 * @param {() => void} signOut
 */
export function frame(me, status, servers, signOut) {
  const widest = widestScope(me);
  return h("header", {},
    h("a", { class: "skip", href: "#", onclick: skipToPage }, "Skip to the page"),
    h("div", { class: "bar" },
      h("span", { class: "brand" }, h("img", { src: "icon.svg", alt: "" }), "Bulkhead"),
      navigation(me, status),
      h("div", { class: "account" },
        freshness(),
        h("span", { class: "who" }, me.name, me.name !== me.role && h("span", { class: "muted" }, ` · ${me.role}`)),
        h("button", { class: "quiet", onclick: signOut }, "Sign out")),
      widest && may(me, "pause") && h("button", { class: "pause-all", onclick: () => askToStop("pause", widest) }, `Pause ${widest.kind}`)),
    h("div", { role: "alert" }, staleBanner(servers)),
    h("div", { role: "status" }, heldBanner(status)));
}

/** @param {Event} event */
function skipToPage(event) {
  event.preventDefault();
  document.querySelector("h1")?.focus();
}

/** @param {pb.Token} me @param {pb.FleetStatus | undefined} status */
function navigation(me, status) {
  const sections = sectionsFor(me);
  const here = currentRoute().path[0] || sections[0]?.path;
  return h("nav", { "aria-label": "Sections" }, sections.map(({ path, title, count }) => {
    const waiting = status && count?.(status);
    return h("a", { href: href([path]), "aria-current": path === here && "page" },
      title, waiting ? h("span", { class: "count" }, " ", number(waiting)) : null);
  }));
}

function freshness() {
  const feeds = liveFeeds();
  if (feeds.some((feed) => feed.stale)) return h("span", { class: "state bad" }, "Stale");
  return h("span", { class: "state good", hidden: feeds.length === 0 }, "Live");
}

/** @param {pb.ListServersResponse | undefined} servers */
function staleBanner(servers) {
  const stale = liveFeeds().filter((feed) => feed.stale);
  if (stale.length === 0) return null;
  const error = stale.find((feed) => feed.error)?.error;
  const loaded = stale.map((feed) => feed.loadedAt).filter(Boolean);
  const outage = !error || error instanceof ApiError && error.passing;
  const others = outage && servers?.servers.filter(({ address }) => address !== location.host) || [];
  return h("p", { class: "banner bad" },
    h("strong", {}, loaded.length > 0 ? `Stale: what you see is from ${timeOfDay(Math.min(...loaded))}.` : "This page could not be loaded."),
    ` ${error?.message ?? "The server is slow to answer."}`,
    outage && " The console keeps trying.",
    others.length > 0 && [" Other servers:", others.map(({ name, address }) => [" ", h("a", { href: `https://${address}/console/` }, name)])]);
}

/** @param {pb.FleetStatus | undefined} status */
function heldBanner(status) {
  const hold = status?.holds.find(({ scope }) => scope.kind === "fleet");
  return hold && h("p", { class: "banner warn" },
    h("strong", {}, hold.action === "resume" ? "The fleet is being resumed gradually." : "The whole fleet is held."),
    " ", h("a", { href: href(["stops"]) }, "See the holds"));
}
