import { createRequire } from "node:module";

const tools = createRequire(new URL("../../../.cache/console/", import.meta.url));
const globals = tools("globals");

export default [
  tools("@eslint/js").configs.recommended,
  { rules: { eqeqeq: "error", "no-shadow": "error", "no-var": "error", "prefer-const": "error", "no-implied-eval": "error" } },
  { files: ["web/**"], languageOptions: { globals: globals.browser } },
  // A test runs some of its functions in the page.
  { ignores: ["web/**"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
