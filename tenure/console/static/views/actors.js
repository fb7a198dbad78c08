// Searches and compares the nodes of a supervision tree.

export function* walk(node) {
  yield node;
  for (const child of node.children) yield* walk(child);
}

/** Whether a node only leads to others, and has no figures of its own. */
export const isOutline = ({ status, incarnation }) => status === "running" && !incarnation;

/** The tenant and id of the session at a path, on this host or another. */
export function sessionAt(path) {
  const [, tenant, id] = path.match(/^(?:\/hosts\/.+?)?\/sessions\/([^/]+)\/(.+)$/s) ?? [];
  return id && { tenant, id };
}

export const isTroubled = ({ restarts, status, detail }) =>
  restarts > 0 || status !== "running" || detail.state === "FAILED" || detail.quarantined;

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

/** The actors of `shape`, in their places, with what `latest` says of them. */
export function inShape(shape, latest) {
  const nodes = new Map([...walk(latest)].map((node) => [node.path, node]));
  const updated = (node) => ({
    ...(nodes.get(node.path) ?? { ...node, status: "unlisted", detail: {} }),
    children: node.children.map(updated),
    hidden: node.hidden,
  });
  return updated(shape);
}

/** The actors that have restarted between two reads of the tree, `seconds` apart. */
export function restartedSince(before, after, seconds) {
  const known = new Map([...walk(before)].map((node) => [node.path, node]));
  return [...walk(after)].filter(({ path, restarts, uptime }) =>
    known.has(path) ? restarts > known.get(path).restarts : restarts > 0 && uptime < seconds,
  );
}
