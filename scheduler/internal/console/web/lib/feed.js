// Something that is asked for again and again, and knows when its answer is no longer to be believed.

import { serverNow } from "./clock.js";

const DEFAULT_PERIOD_MS = 3000;
/** An answer that is this late makes the last one stale. */
const PATIENCE_MS = 5000;
/** A feed rests for at least this many times as long as it took, so that a busy server is asked less often. */
const REST_FACTOR = 2;
const MAX_REST_MS = 15_000;

/** @type {Set<Feed<unknown>>} */
const live = new Set();

export const liveFeeds = () => [...live];

/** Asks for everything anew, as after a change. */
export function refreshAll() {
  for (const feed of live) void feed.refresh();
}

/** @template T */
export class Feed {
  /** The latest answer, which outlasts an error. @type {T | undefined} */
  value;
  /** @type {Error | undefined} */
  error;
  /** By the servers' clock, or zero. */
  loadedAt = 0;

  #load;
  #signal;
  #changed;
  #periodMs;
  #attempt = new AbortController();
  #dueAt = Date.now();
  #timer = 0;

  /** @param {(signal: AbortSignal) => Promise<T>} load @param {AbortSignal} signal Ends the feed. @param {() => void} changed */
  constructor(load, signal, changed, periodMs = DEFAULT_PERIOD_MS) {
    this.#load = load;
    this.#signal = signal;
    this.#changed = changed;
    this.#periodMs = periodMs;
    live.add(this);
    signal.addEventListener("abort", () => live.delete(this));
    void this.refresh();
  }

  get stale() {
    return this.error !== undefined || Date.now() > this.#dueAt + PATIENCE_MS;
  }

  /** Drops the answer that is on its way, which may be to an older question. A hidden tab asks nothing. */
  async refresh() {
    clearTimeout(this.#timer);
    this.#attempt.abort();
    if (this.#signal.aborted || document.hidden) return;
    this.#attempt = new AbortController();
    const signal = AbortSignal.any([this.#signal, this.#attempt.signal]);
    const began = Date.now();
    const [outcome] = await Promise.allSettled([this.#load(signal)]);
    if (signal.aborted) return;

    if (outcome.status === "fulfilled") [this.value, this.error, this.loadedAt] = [outcome.value, undefined, serverNow()];
    else this.error = outcome.reason;
    const restMs = Math.max(this.#periodMs, this.error ? 0 : Math.min(REST_FACTOR * (Date.now() - began), MAX_REST_MS));
    this.#dueAt = Date.now() + restMs;
    this.#timer = setTimeout(() => this.refresh(), restMs);
    this.#changed();
  }
}
