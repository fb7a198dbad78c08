// The frame around every view: navigation, the account, and notices of problems.

import { h } from "./dom.js";
import { signOut } from "./auth.js";
import { QUESTIONS_MAX } from "./vitals.js";

const ICONS = {
  overview: "M3 12h4l3-8 4 16 3-8h4",
  tree: "M3 9h5v6H3zM16 3h5v6h-5zM16 15h5v6h-5zM8 12h4M16 6h-4v12h4",
  sessions: "M4 5h16v11H10l-4 4v-4H4z",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1.5 3h5l1.5-3h5",
  audit: "M12 3l8 3v6c0 5-4 8-8 9-4-1-8-4-8-9V6zM9 12l2 2 4-4",
  schedules: "M4 6h16v14H4zM4 10h16M8 3v5M16 3v5",
};
const STATUSES = { connecting: "Connecting", live: "Live", lost: "Offline" };
const THEME = "tenure theme";

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";

export function shell(client, vitals, names, current) {
  const waiting = vitals.questions?.length;
  document.title = waiting ? `(${waiting}) Tenure` : "Tenure";
  const status = h("span.connection", { class: client.status }, STATUSES[client.status]);
  const logo = h("img", { src: "console/logo.svg", alt: "", width: 26, height: 26 });
  const tabs = names.map((name, at) => tab(name, at + 1, name === current?.name, waiting));
  return h(
    "div.shell",
    h(
      "aside.sidebar",
      h("div.brand", logo, h("strong", "Tenure"), status),
      h("nav", { "aria-label": "Views" }, tabs),
      client.welcome && account(client.welcome),
    ),
    h(
      "main",
      h("div.notices", notices(client, vitals, current)),
      current && h("div.view", { key: current.key, class: client.status }, current.draw()),
    ),
  );
}

function tab(name, key, isCurrent, waiting) {
  const count = waiting >= QUESTIONS_MAX ? `${QUESTIONS_MAX}+` : waiting;
  return h(
    "a",
    { href: `#/${name}`, "aria-current": isCurrent && "page", "aria-keyshortcuts": key },
    h("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: ICONS[name] })),
    h("span.label", name),
    name === "inbox" && waiting > 0 && h("span.count", count),
    h("kbd", { "aria-hidden": "true" }, key),
  );
}

function account({ name, role, tenant, allTenants }) {
  const onchange = ({ target }) => {
    location.search = new URLSearchParams({ tenant: target.value.trim() });
  };
  const box = { value: tenant, disabled: !allTenants, "aria-label": "Tenant", onchange };
  return h(
    "div.account",
    h("label", h("span", "Tenant"), h("input", box)),
    h("p.quiet", `${name} · ${role}`),
    h(
      "div.controls",
      h("button.small.theme", { onclick: switchTheme }, "Theme"),
      h("button.small", { onclick: signOut }, "Sign out"),
    ),
  );
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  const isDark = dataset.theme ? dataset.theme === "dark" : prefersDark;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem(THEME, dataset.theme);
}

function notices(client, vitals, current) {
  const notice = (tone, ...text) => h("p.notice", { class: tone, role: "alert" }, text);
  if (client.status === "lost") {
    const rest = ` ${client.reason} What you see may be out of date. Trying again…`;
    return notice("bad", h("strong", "The connection is lost."), rest);
  }
  const down = vitals.host?.capabilities?.filter((each) => !each.up) ?? [];
  return [
    down.map(({ name, cause }) => notice("warn", h("strong", `${name} is down. `), cause)),
    [...new Set([...vitals.errors(), ...(current?.scope.errors ?? [])])].map((error) =>
      notice("warn", error),
    ),
  ];
}
