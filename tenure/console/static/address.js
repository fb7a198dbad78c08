// The page's address after the `#`: a view, perhaps a session's id, and the view's filter.

/** Reads `#/NAME/ID?QUERY`. An id that is not percent-encoded is taken as it stands. */
export function readAddress() {
  const [, name, id, query] = location.hash.match(/^#\/(\w+)(?:\/([^?]+))?\/?(?:\?(.*))?$/) ?? [];
  return { name, id: id && decoded(id), query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Puts the values that are set into the address. With `push`, Back returns to those before. */
export function writeQuery(query, push) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  const [path] = location.hash.split("?");
  history[push ? "pushState" : "replaceState"](null, "", `${path || "#/"}${text && `?${text}`}`);
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
