// The frame around every view: navigation, the account, and notices of problems.

import { h } from "./dom.js";
import { signOut } from "./auth.js";
import { QUESTIONS_MAX } from "./vitals.js";
import { sessionLink } from "./widgets.js";

const ICONS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  tree: "M3 9h5v6H3zM16 3h5v6h-5zM16 15h5v6h-5zM8 12h4M16 6h-4v12h4",
  sessions: "M4 5h16v11H10l-4 4v-4H4z",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  audit: "M12 3l8 3v6c0 5-4 8-8 9-4-1-8-4-8-9V6zM9 12l2 2 4-4",
  schedules: "M4 6h16v14H4zM4 10h16M8 3v5M16 3v5",
  workers: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5h.01M8 16.5h.01",
  tenants: "M4 20V5h9v15M13 10h7v10M2 20h20M8 9h1M8 13h1M16 14h1",
};
const STATUSES = {
  connecting: "Connecting",
  live: "Live",
  slow: "Slow",
  stopped: "No host",
  lost: "Offline",
};
const THEME = "tenure theme";

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";

export function shell(client, vitals, names, current, hasToken) {
  const waiting = waitingCount(vitals.questions);
  document.title = waiting ? `(${waiting}) Tenure` : "Tenure";
  const state = connectionOf(client, vitals);
  const status = h("span.connection", { class: state }, STATUSES[state]);
  const logo = h("img", { src: "console/logo.svg", alt: "", width: 26, height: 26 });
  const tabs = names.map((name, at) => tab(name, at + 1, name === current?.name, waiting));
  const skip = () => document.querySelector("main").focus();
  return h(
    "div.shell",
    h(
      "aside.sidebar",
      h("button.skip", { onclick: skip }, "Skip to the view"),
      h("div.brand", logo, h("strong", "Tenure"), status),
      h("nav", { "aria-label": "Views" }, tabs),
      account(client.welcome, hasToken),
    ),
    h(
      "main",
      { tabindex: -1 },
      h("div.notices", notices(client, vitals)),
      current && h("div.view", { key: current.key, class: client.status }, current.draw()),
    ),
  );
}

function connectionOf({ status, welcome }, { questions }) {
  if (status !== "live") return status;
  if (!welcome.running) return "stopped";
  return questions.isOverdue ? "slow" : "live";
}

function waitingCount({ state, value }) {
  if (state !== "current") return state === "loading" ? null : "?";
  return value.length >= QUESTIONS_MAX ? `${QUESTIONS_MAX}+` : value.length || null;
}

function tab(name, key, isCurrent, waiting) {
  return h(
    "a",
    { href: `#/${name}`, "aria-current": isCurrent && "page", "aria-keyshortcuts": key },
    h("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] })),
    h("span.label", name),
    name === "inbox" && waiting && h("span.count", waiting),
    h("kbd", { "aria-hidden": "true" }, key),
  );
}

/** Someone whom an application's cookie signs in has nothing here to sign out of. */
function account(welcome, hasToken) {
  return h(
    "div.account",
    welcome && [tenantBox(welcome), h("p.quiet", `${welcome.name} · ${welcome.role}`)],
    h(
      "div.controls",
      h("button.small.theme", { onclick: switchTheme }, "Theme"),
      hasToken && h("button.small", { onclick: signOut }, "Sign out"),
    ),
  );
}

function tenantBox({ tenant, allTenants }) {
  const onchange = ({ target }) => {
    location.search = new URLSearchParams({ tenant: target.value.trim() });
  };
  const box = { value: tenant, disabled: !allTenants, "aria-label": "Tenant", onchange };
  return h("label", h("span", "Tenant"), h("input", box));
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, dataset.theme);
}

function notices({ status, reason, welcome }, { host }) {
  const notice = (tone, title, ...text) =>
    h("p.notice", { class: tone, role: "alert" }, h("strong", `${title} `), text);
  if (status === "lost") {
    const rest = welcome ? "What you see may be out of date. Trying again…" : "Trying again…";
    return notice("bad", "The connection is lost.", `${reason} ${rest}`);
  }
  const { running, sessionId } = welcome ?? {};
  const stored = "You see what it has stored. Nothing runs until a host starts.";
  const down = host.value?.capabilities.filter((each) => !each.up) ?? [];
  return [
    running === false && notice("warn", "No host is listening on this home.", stored),
    sessionId && notice("warn", "This token is for one session:", sessionLink(sessionId)),
    down.map(({ name, cause }) =>
      name === "workers"
        ? notice("warn", "No worker can start.", h("a", { href: "#/workers" }, "See why."))
        : notice("warn", `${name} is down.`, cause),
    ),
  ];
}
