// Signing in and out. No secret stays in the page's address.

import { h } from "./dom.js";

const KEY = `tenure ${location.pathname}`;

/** What `Client` signs in with. With no token, an application's own cookies may still do. */
export async function credentials() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  if (ticket) {
    history.replaceState(null, "", location.pathname + location.search);
    const headers = { Authorization: `Bearer ${ticket}` };
    const answer = await fetch("sign-in", { method: "POST", headers });
    // This key dies with `tenure console`, so every tab may share it. A typed token stays in one.
    if (answer.ok) localStorage.setItem(KEY, await answer.text());
  }
  const kept = JSON.parse(sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? {};
  return { ...kept, tenant: new URLSearchParams(location.search).get("tenant") || kept.tenant };
}

export function signOut() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  location.reload();
}

export function signInPage(problem) {
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, JSON.stringify({ token: event.target.token.value.trim() }));
    location.reload();
  };
  const token = { name: "token", type: "password", required: true, autofocus: true };
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "console/logo.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in to Tenure"),
      problem && h("p.notice.bad", { role: "alert" }, problem),
      h("p.quiet", "Run ", h("code", "tenure console"), " for a new link, or paste a token."),
      h("label", "Token", h("input", { ...token, pattern: "\\s*[\\w.~\\-]+\\s*" })),
      h("button.primary", "Sign in"),
    ),
  );
}
