// The files of a conversation. Images are shown, and any other file can be saved.

import { h } from "../dom.js";
import { fileBadge } from "./message.js";

/** An SVG can hold a script, which would run as this page if the image were opened by itself. */
const IMAGE = /^image\/(png|jpeg|gif|webp|avif)(;|$)/i;
const SHOWN_UNASKED = 50;

export class Files {
  #scope;
  #sessionId;
  #loaded = new Map();
  #queue = Promise.resolve();

  constructor(scope, sessionId) {
    [this.#scope, this.#sessionId] = [scope, sessionId];
    scope.signal.addEventListener("abort", () => this.clear());
  }

  clear() {
    for (const { url } of this.#loaded.values()) URL.revokeObjectURL(url);
    this.#loaded = new Map();
  }

  /** A file that has only a URL is a link, since the console loads nothing from elsewhere. */
  draw = (file) => {
    const [key, isImage] = [file.id ?? file.data, IMAGE.test(file.media_type)];
    const item = (...content) => h("div.attachment", content);
    if (typeof key !== "string") {
      const link = { href: file.url, target: "_blank", rel: "noreferrer" };
      return item(fileBadge(file), /^https?:\/\//i.test(file.url) && h("a", link, file.url));
    }
    const load = () => this.#load(key, file, isImage);
    if (isImage && !this.#loaded.has(key) && this.#loaded.size < SHOWN_UNASKED) load();
    const { url, error, isLoading } = this.#loaded.get(key) ?? {};
    const name = file.name ?? file.media_type;
    if (url && isImage)
      return item(h("a", { href: url, target: "_blank" }, h("img", { src: url, alt: name })));
    if (url) return item(fileBadge(file), h("a", { href: url, download: name }, "Save"));
    return item(
      fileBadge(file),
      error && h("span.result.bad", error),
      isLoading ? h("span.quiet", "Loading…") : h("button.small", { onclick: load }, "Load"),
    );
  };

  #load(key, file, isImage) {
    const loaded = this.#loaded;
    const params = { sessionId: this.#sessionId, id: file.id };
    loaded.set(key, { isLoading: true });
    this.#queue = this.#queue.then(async () => {
      if (loaded !== this.#loaded) return;
      try {
        const { data } = file.data ? file : await this.#scope.client.call("file.download", params);
        const bytes = Uint8Array.from(atob(data), (each) => each.charCodeAt(0));
        const type = isImage ? file.media_type.split(";")[0] : "application/octet-stream";
        const isWanted = loaded === this.#loaded;
        if (isWanted) loaded.set(key, { url: URL.createObjectURL(new Blob([bytes], { type })) });
      } catch (error) {
        loaded.set(key, { error: error.message });
      }
      this.#scope.redraw();
    });
  }
}
