// Where the code of a session's turn is just now.

import { h } from "../dom.js";
import { known } from "../reading.js";

const POLL_MS = 1500;

/** `sessionOf` gives the `tenant` and `id` of a session that has a turn. Only operators see it. */
export function watchStack(scope, sessionOf) {
  const { client } = scope;
  const wanted = () => client.may("operator") && sessionOf();
  const lines = scope.read(POLL_MS, () => {
    const { tenant, id } = wanted() || {};
    return id ? client.call("session.stack", { sessionId: id, forTenant: tenant }) : [];
  });
  const text = (all) => h("pre.trace", { tabindex: 0 }, all.join("\n"));
  return {
    restart: () => lines.restart(),
    draw: () => Boolean(wanted()) && lines.value?.length !== 0 && known(lines, text),
  };
}
