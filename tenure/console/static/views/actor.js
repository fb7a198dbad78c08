// One actor: reading it, however large the tree is, and killing it.

import { action } from "../actions.js";
import { sessionAt, walk } from "./actors.js";

const POLL_MS = 1000;

/**
 * A reading of the node at the path that `pathOf` gives, or of null if there is none.
 * With `owner`, a session's own actor is found on whichever host, and never a proxy of it.
 */
export function watchActor(scope, pathOf, { owner = false } = {}) {
  return scope.read(POLL_MS, async () => {
    const path = pathOf();
    if (!path) return null;
    const nodes = [...walk(await scope.client.call("supervision.tree", { path }))];
    const isOwner = (node) => node.path.endsWith(path) && !node.detail.owner;
    return nodes.find(owner ? isOwner : (node) => node.path === path) ?? null;
  });
}

/** It kills the incarnation that is shown. For anything but a session, it asks first. */
export function killButton(scope, { path, incarnation, strategy }) {
  return action(scope, {
    label: "Kill",
    style: "danger",
    method: "supervision.kill",
    params: { path, incarnation },
    ask: !sessionAt(path) && `Kill ${path}${strategy ? ", and every actor below it" : ""}?`,
    done: `Killed ${path}.`,
    disabled: !incarnation,
  });
}
