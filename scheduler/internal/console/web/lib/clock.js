// The servers' time. A laptop whose clock is fast must not say that a deadline has passed.

/** A Date header is rounded down and arrives late, so the highest offset is the best, unless a clock has been set. */
const CLOCK_STEP_MS = 2000;

let offsetMs = 0;
let known = false;

/** @param {string | null} header */
export function noteServerDate(header) {
  const seen = Date.parse(header ?? "") - Date.now();
  if (Number.isNaN(seen)) return;
  if (!known || seen > offsetMs || seen < offsetMs - CLOCK_STEP_MS) offsetMs = seen;
  known = true;
}

export const serverNow = () => Date.now() + offsetMs;
