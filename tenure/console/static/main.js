// Signs in, and keeps the view that the address names on the page.

import { readAddress } from "./address.js";
import { patch } from "./dom.js";
import { Client } from "./client.js";
import { released, watchingPointer } from "./pointer.js";
import { ViewScope } from "./scope.js";
import { shell } from "./shell.js";
import { credentials, signInPage } from "./auth.js";
import { audit } from "./views/audit.js";
import { inbox } from "./views/inbox.js";
import { overview } from "./views/overview.js";
import { schedules } from "./views/schedules.js";
import { session } from "./views/session.js";
import { sessions } from "./views/sessions.js";
import { tenants } from "./views/tenants.js";
import { tree } from "./views/tree.js";
import { workers } from "./views/workers.js";
import { watchVitals } from "./vitals.js";

// A view takes its scope and the host's vitals, and returns the function that draws it.
const VIEWS = { overview, tree, sessions, inbox, audit, schedules, workers, tenants };

/** Ages and overdue answers change with no news from the host. */
const TICK_MS = 1000;

const who = await credentials();
const client = new Client(who);
const vitals = watchVitals(new ViewScope(client, redraw));
let current = null;
let [frame, visits] = [null, 0];

function redraw() {
  frame ??= requestAnimationFrame(async () => {
    await released();
    frame = null;
    watchingPointer(() => patch(document.getElementById("app"), [page()]));
  });
}

const names = () =>
  Object.keys(VIEWS).filter((name) => name !== "tenants" || client.welcome?.allTenants);

function page() {
  if (client.status === "refused") return signInPage(client, who);
  return shell(client, vitals, names(), current, Boolean(who.token));
}

function navigate() {
  const { name: wanted, id } = readAddress();
  const name = names().includes(wanted) ? wanted : "overview";
  const scope = new ViewScope(client, redraw);
  current?.scope.end();
  const one = name === "sessions" && id;
  const draw = one ? session(scope, vitals, id) : VIEWS[name](scope, vitals);
  current = { name, scope, draw, key: ++visits };
  scrollTo(0, 0);
  redraw();
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, textarea, select")) {
    if (event.key === "Escape") escapeFrom(event.target);
  } else if (event.key === "/") {
    event.preventDefault();
    document.querySelector("main :is([type=search], [name=message])")?.focus();
  } else if (names()[event.key - 1]) {
    location.hash = `#/${names()[event.key - 1]}`;
  }
}

/** Empties a filter, or leaves a field that is no filter or is empty. */
function escapeFrom(field) {
  if (field.type !== "search" || !field.value) return field.blur();
  field.value = "";
  field.dispatchEvent(new Event("input", { bubbles: true }));
}

client.addEventListener("change", () => {
  if (client.status === "live" && !current) navigate();
  redraw();
});
addEventListener("hashchange", () => {
  if (location.hash.startsWith("#ticket=")) location.reload();
  else if (current) navigate();
});
addEventListener("keydown", onKey);
setInterval(redraw, TICK_MS);
redraw();
