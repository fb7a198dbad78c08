/** An image, a sound or a document among the parts of an input. */
export interface FilePart {
  type: "file";
  media_type: string;
  name?: string;
  data?: string;
  url?: string;
  /** The host's id for it, from an upload or from the history. */
  id?: string;
}

const CHUNK_BYTES = 8192;

/** A file for a model, given by its bytes, or by an http or https URL that Tenure never fetches. */
export function file(source: Uint8Array | string, mediaType: string, name?: string): FilePart {
  const where = typeof source === "string" ? { url: source } : { data: base64(source) };
  return { type: "file", media_type: mediaType, ...where, name };
}

function base64(bytes: Uint8Array): string {
  let binary = "";
  for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
    binary += String.fromCharCode(...bytes.subarray(at, at + CHUNK_BYTES));
  }
  return btoa(binary);
}

/** Whether a part of an input is a file that has its bytes with it. */
export function hasData(part: unknown): part is FilePart & { data: string } {
  const { type, media_type, data } = (part ?? {}) as Partial<FilePart>;
  return type === "file" && media_type !== undefined && typeof data === "string";
}
