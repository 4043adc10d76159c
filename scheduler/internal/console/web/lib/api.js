// The public JSON API, called with the token as a bearer.

import { noteServerDate } from "./clock.js";
import { sentence } from "./text.js";

const TOKEN_KEY = "bulkhead-token";
const TIMEOUT_MS = 15_000;
const PAGE_SIZE = 1000;
/** Connect frames each message of a stream with a byte of flags and four of length. */
const PREFIX_BYTES = 5;
const END_FLAG = 2;

export class ApiError extends Error {
  /** @param {string} code Connect's, or "unreachable". @param {string} message */
  constructor(code, message) {
    super(sentence(message));
    this.code = code;
    /** Whether the same call may work later. If it changes something, it may also have worked now. */
    this.passing = ["unreachable", "unavailable", "deadline_exceeded"].includes(code);
  }
}

const unreachable = () => new ApiError("unreachable", `the server at ${location.host} cannot be reached`);

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** @param {string} secret */
export const keepToken = (secret) => sessionStorage.setItem(TOKEN_KEY, secret);
export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);
export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** @param {string} procedure @param {string} type @param {BodyInit} body @param {AbortSignal} signal */
async function post(procedure, type, body, signal) {
  const response = await fetch(`/bulkhead.v1.${procedure}`, {
    method: "POST", body, signal, credentials: "omit", redirect: "error",
    headers: { "Authorization": `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`, "Content-Type": type },
  });
  noteServerDate(response.headers.get("Date"));
  if (response.ok) return response;
  const { code, message } = await response.json();
  throw new ApiError(code, message ?? code);
}

/**
 * @template {keyof Answers} P
 * @param {P} procedure
 * @param {object} request
 * @param {AbortSignal} [signal]
 * @returns {Promise<Answers[P]>}
 */
export async function call(procedure, request, signal) {
  const limits = [AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])];
  try {
    return await (await post(procedure, "application/json", JSON.stringify(request), AbortSignal.any(limits))).json();
  } catch (error) {
    throw error instanceof ApiError ? error : unreachable();
  }
}

/**
 * Collects a list, up to a number of its pages.
 * @template {"NodeService/ListNodes" | "StopService/ListHolds"} P
 * @param {P} procedure
 * @param {number} most
 * @param {AbortSignal} signal
 */
export async function callPages(procedure, most, signal) {
  /** @type {Answers[P][]} */
  const pages = [];
  let token = "";
  do {
    const page = await call(procedure, { page_size: PAGE_SIZE, page_token: token }, signal);
    pages.push(page);
    token = page.next_page_token;
  } while (token && pages.length < most);
  return { pages, whole: !token };
}

/**
 * @template {keyof Answers} P
 * @param {P} procedure
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Answers[P]>}
 */
export async function* stream(procedure, request, signal) {
  const message = new TextEncoder().encode(JSON.stringify(request));
  const prefix = new DataView(new ArrayBuffer(PREFIX_BYTES));
  prefix.setUint32(1, message.length);
  try {
    const response = await post(procedure, "application/connect+json", await new Blob([prefix, message]).arrayBuffer(), signal);
    for await (const { flags, content } of frames(/** @type {ReadableStream<Uint8Array>} */ (response.body))) {
      if (!(flags & END_FLAG)) yield content;
      else if (content.error) throw new ApiError(content.error.code, content.error.message ?? content.error.code);
      else return;
    }
  } catch (error) {
    if (error instanceof ApiError) throw error;
  }
  throw unreachable();
}

/** @param {ReadableStream<Uint8Array>} body */
async function* frames(body) {
  const reader = body.getReader();
  let pending = new Uint8Array();
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const joined = new Uint8Array(pending.length + read.value.length);
    joined.set(pending);
    joined.set(read.value, pending.length);
    for (pending = joined; pending.length >= PREFIX_BYTES;) {
      const end = PREFIX_BYTES + new DataView(pending.buffer, pending.byteOffset).getUint32(1);
      if (pending.length < end) break;
      yield { flags: pending[0], content: JSON.parse(new TextDecoder().decode(pending.subarray(PREFIX_BYTES, end))) };
      pending = pending.subarray(end);
    }
  }
}
