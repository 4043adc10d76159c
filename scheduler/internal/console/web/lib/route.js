// Addresses within the console, such as #/sessions?pool=acme/triage. They stay in the browser.

export function currentRoute() {
  const [path, ...query] = location.hash.replace(/^#\/?/, "").split("?");
  return { path: path.split("/").map(decode), query: new URLSearchParams(query.join("?")) };
}

/** @param {string} segment */
function decode(segment) {
  try {
    return decodeURIComponent(segment);
  } catch {
    return segment;
  }
}

/** @param {string[]} path @param {Record<string, string> | URLSearchParams} [query] */
export function href(path, query) {
  const search = String(new URLSearchParams(query));
  return `#/${path.map(encodeURIComponent).join("/")}${search && "?"}${search}`;
}

/** Changes a filter, so that a reload or Back finds it again. @param {URLSearchParams} query @param {string} name @param {string} value */
export function setFilter(query, name, value) {
  if (value) query.set(name, value);
  else query.delete(name);
  history.replaceState(null, "", href(currentRoute().path, query));
}
