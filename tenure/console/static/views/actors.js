// Searches and compares the nodes of a supervision tree.

function* walk(node) {
  yield node;
  for (const child of node.children) yield* walk(child);
}

export const nodeAt = (root, path) => [...walk(root)].find((node) => node.path === path);

/** The tenant and id of the session at a path, on this host or another. */
export function sessionAt(path) {
  const [, tenant, id] = path.match(/^(?:\/hosts\/.+?)?\/sessions\/([^/]+)\/(.+)$/s) ?? [];
  return id && { tenant, id };
}

export const isTroubled = (node) => node.restarts > 0 || node.status !== "running";

export function matches({ path, status, lastError, detail }, text) {
  const fields = [path, status, lastError, detail.state, detail.agent];
  return fields.some((field) => field?.toLowerCase().includes(text.toLowerCase()));
}

/** The wanted actors and the supervisors above them, with at most `limit` to a branch. */
export function narrowed(node, wanted, limit) {
  const kept = node.children.map((child) => narrowed(child, wanted, limit)).filter(Boolean);
  if (!kept.length && !wanted(node)) return null;
  return { ...node, children: kept.slice(0, limit), hidden: Math.max(0, kept.length - limit) };
}

/** The actors that have restarted between two reads of the tree, `seconds` apart. */
export function restartedSince(before, after, seconds) {
  const known = new Map([...walk(before)].map((node) => [node.path, node]));
  return [...walk(after)].filter(({ path, restarts, uptime }) =>
    known.has(path) ? restarts > known.get(path).restarts : restarts > 0 && uptime < seconds,
  );
}
