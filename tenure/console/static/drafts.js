// What has been typed and not sent. It stays through Back and a reload, until the tab is closed.

const ALL = `tenure draft ${location.pathname}`;
const PREFIX = ALL + location.search;
/** The browser stores only a few megabytes. A longer draft lasts until the page is loaded again. */
const STORED_MAX = 100_000;

const drafts = new Map();

export const draftOf = (key) => drafts.get(key) ?? sessionStorage.getItem(`${PREFIX} ${key}`);

/** A `text` of null forgets the draft. */
export function setDraft(key, text) {
  drafts.set(key, text);
  sessionStorage.removeItem(`${PREFIX} ${key}`);
  if (text && text.length <= STORED_MAX) sessionStorage.setItem(`${PREFIX} ${key}`, text);
}

/** Gives `field` the draft of that key, and keeps there what is typed into it. */
export function drafted(key, field) {
  field.dataset.draft = key;
  if (draftOf(key) !== null) field.value = draftOf(key);
  return field;
}

/** Puts a field back as it was before anything was typed. */
export function discardDraft(field) {
  setDraft(field.dataset.draft, null);
  field.value = field.defaultValue;
}

export function discardDrafts() {
  for (const key of Object.keys(sessionStorage)) {
    if (key.startsWith(ALL)) sessionStorage.removeItem(key);
  }
}

function keep({ target }) {
  if (target.dataset.draft) setDraft(target.dataset.draft, target.value);
}

addEventListener("input", keep, { capture: true });
