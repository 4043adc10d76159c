// Keeps the keyboard's place when what had the focus goes away.

/**
 * Returns a function that gives the focus back, if it has been lost: to what has it now, or else to the
 * nearest thing around that. It never picks another button, which the next key would press.
 */
export function rememberFocus() {
  /** @type {HTMLElement[]} */
  const around = [];
  for (let at = document.activeElement; at instanceof HTMLElement && at !== document.body; at = at.parentElement) around.push(at);

  return () => {
    if (document.activeElement !== document.body) return;
    const nearest = around.find((element) => element.isConnected && (element === around[0] || element.hasAttribute("tabindex")));
    (nearest ?? document.querySelector("h1"))?.focus({ preventScroll: true });
  };
}
