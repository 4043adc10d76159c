// Takes turns between the sign-in form and the console.

import { forgetToken } from "./lib/api.js";
import { runShell } from "./shell.js";
import { signIn } from "./signin.js";

const root = /** @type {HTMLElement} */ (document.getElementById("console"));

for (let notice = ""; ; forgetToken()) {
  notice = await runShell(root, await signIn(root, notice));
}
