// Signing in and out. No secret stays in the page's address.

import { h } from "./dom.js";
import { discardDrafts } from "./drafts.js";

const KEY = `tenure ${location.pathname}`;
const TOKEN = /^(?:bearer\s+)?([\w.~-]+)$/i;

/** What `Client` signs in with. With no token, an application's own cookies may still do. */
export async function credentials() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get("ticket");
  const linkProblem = ticket && (await redeem(ticket));
  const kept = JSON.parse(sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY)) ?? {};
  return { ...kept, tenant: chosenTenant() || kept.tenant, linkProblem };
}

/** Buys a key with the ticket of a link, or says why it could not. */
async function redeem(ticket) {
  history.replaceState(null, "", location.pathname + location.search);
  const request = { method: "POST", headers: { Authorization: `Bearer ${ticket}` } };
  const answer = await fetch("sign-in", request).catch(() => null);
  if (!answer?.ok) return "This link has been used, or is from an earlier `tenure console`.";
  // This key dies with `tenure console`, so every tab may share it. A typed token stays in one.
  localStorage.setItem(KEY, await answer.text());
  sessionStorage.removeItem(KEY);
  return null;
}

const chosenTenant = () => new URLSearchParams(location.search).get("tenant");

export function signOut() {
  sessionStorage.removeItem(KEY);
  localStorage.removeItem(KEY);
  discardDrafts();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

/** The page for someone whom the host has turned away. It always offers a way on. */
export function signInPage(client, { token, linkProblem }) {
  const problem =
    client.reason || linkProblem || (token && "That token is unknown, revoked or expired.");
  const ownTenant = { href: location.pathname + location.hash };
  const run = ["Run ", h("code", "tenure console"), " for a new link"];
  return h(
    "main.sign-in",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "console/logo.svg", alt: "", width: 40, height: 40 }),
      h("h1", "Sign in to Tenure"),
      problem && h("p.notice.bad", { role: "alert" }, problem),
      client.reason && chosenTenant() && h("a.button", ownTenant, "Go to your own tenant"),
      client.isRelayed
        ? h("p.quiet", run, ". This port takes no token.")
        : [h("p.quiet", run, ", or paste a token."), tokenBox(), h("button.primary", "Sign in")],
    ),
  );
}

function tokenBox() {
  const oninput = ({ target }) => {
    const fits = TOKEN.test(target.value.trim());
    target.setCustomValidity(fits ? "" : "A token has only letters, digits and . _ ~ -");
  };
  const box = { name: "token", type: "password", required: true, autofocus: true, oninput };
  return h("label", "Token", h("input", box));
}

function onsubmit(event) {
  event.preventDefault();
  const [, token] = event.target.token.value.trim().match(TOKEN);
  sessionStorage.setItem(KEY, JSON.stringify({ token }));
  location.reload();
}
