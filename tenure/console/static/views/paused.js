// Reads a tenant's paused sessions. A listing does not say why one is paused, so each is looked at.

const POLL_MS = 3000;

/**
 * A reading of the `limit` that changed last, each as its line in the listing and its snapshot.
 * The `state` "HELD" keeps to those whose turn is held.
 */
export function pausedSessions(scope, limit, state = "PAUSED") {
  const { client } = scope;
  let seen = new Map();

  async function withSnapshot(line) {
    const earlier = seen.get(line.id);
    if (earlier?.updatedAt === line.updatedAt) return earlier;
    return { ...line, ...(await client.call("session.snapshot", { sessionId: line.id })) };
  }

  return scope.read(POLL_MS, async () => {
    const lines = await client.call("session.list", { state, order: "recent", limit });
    const sessions = await Promise.all(lines.map(withSnapshot));
    seen = new Map(sessions.map((each) => [each.id, each]));
    return sessions.filter((each) => (state === "HELD" ? each.held : each.state === state));
  });
}
