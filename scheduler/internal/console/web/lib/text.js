// Numbers, times and names as people read them. Times are in UTC, as the CLI's are.

import { serverNow } from "./clock.js";

const NUMBERS = new Intl.NumberFormat("en");
const UNITS = /** @type {const} */ ([["d", 86_400], ["h", 3600], ["min", 60]]);

/** @param {number} value */
export const number = (value) => NUMBERS.format(value);

/** @param {number} count @param {string} noun */
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number[]} values */
export const sum = (values) => values.reduce((a, b) => a + b, 0);

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** @param {string} text */
export const sentence = (text) => capital(text) + (text.endsWith(".") ? "" : ".");

/** @param {string | number} time */
export const timeOfDay = (time) => `${new Date(time).toISOString().slice(11, 19)} UTC`;

/** @param {string} time */
export const dateAndTime = (time) => `${time.slice(0, 10)} ${timeOfDay(time)}`;

/** @param {number} seconds @param {(value: number) => number} round */
function span(seconds, round) {
  const [unit, size] = UNITS.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${round(seconds / size)} ${unit}`;
}

/** @param {string} time */
export const age = (time) => span(Math.max(0, serverNow() - Date.parse(time)) / 1000, Math.floor);

/** Is rounded up, and empty once the time has passed. @param {string} time */
export function timeLeft(time) {
  const seconds = (Date.parse(time) - serverNow()) / 1000;
  return seconds > 0 ? span(seconds, Math.ceil) : "";
}

/** @param {pb.Scope} scope */
export const scopeName = ({ kind, name }) => (kind === "fleet" ? "the fleet" : `${kind} ${name}`);

/** @param {pb.Pool} pool */
export const poolName = (pool) => `${pool.tenant}/${pool.name}`;

/** Quotes each word that could pass for several. @param {string[]} words */
export const commandLine = (words) => words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

/** Spells out the characters that hide text or change its order. @param {string} text */
export function visible(text) {
  return text.replace(/(?![\n\t])[\p{Cc}\p{Cf}]/gu, (character) => `\\u${character.codePointAt(0)?.toString(16).padStart(4, "0")}`);
}
