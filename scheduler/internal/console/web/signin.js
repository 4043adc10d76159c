// Asks for a token until the servers accept one.

import { ApiError, call, forgetToken, hasToken, keepToken, messageOf } from "./lib/api.js";
import { h, patch, submitted } from "./lib/dom.js";
import { field, problem } from "./parts/basics.js";

/**
 * @param {HTMLElement} root
 * @param {string} notice Why the last token is no longer in use.
 * @returns {Promise<pb.Token>}
 */
export function signIn(root, notice) {
  return new Promise((resolve) => {
    async function check() {
      draw("", true);
      try {
        resolve(await call("TokenService/GetOwnToken", {}));
      } catch (error) {
        // An outage says nothing about the token, which the next try may use again.
        if (!(error instanceof ApiError && error.passing)) forgetToken();
        draw(messageOf(error), false);
      }
    }

    /** @param {FormData} form */
    function submit(form) {
      const secret = String(form.get("token")).trim();
      if (/[^!-~]/.test(secret)) return draw("That is not a token: it has a space or an unusual character in it.", false);
      if (secret) keepToken(secret);
      void check();
    }

    /** @param {string} trouble @param {boolean} busy */
    function draw(trouble, busy) {
      patch(root, h("main", { class: "signin" },
        h("form", { class: "card stack", method: "post", onsubmit: submitted(submit) },
          h("h1", { class: "brand" }, h("img", { src: "icon.svg", alt: "" }), "Bulkhead"),
          h("p", { class: "muted" }, `Sign in to the fleet at ${location.host}.`),
          field("Token", h("input", { name: "token", type: "password", autocomplete: "off", required: !hasToken() })),
          problem(trouble),
          h("button", { class: "primary", "aria-disabled": String(busy) }, busy ? "Signing in…" : "Sign in"),
          h("p", { class: "muted small" }, "Use the same token as in ", h("code", {}, "BULKHEAD_TOKEN"), ". Only this tab keeps it."))));
    }

    document.title = "Sign in · Bulkhead";
    root.replaceChildren();
    draw(notice, false);
    root.querySelector("input")?.focus();
    if (hasToken()) void check();
  });
}
