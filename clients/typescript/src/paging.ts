import { InvalidArgument } from "./errors.js";

/** The most rows that the host gives in one answer. */
export const PAGE_MAX = 1000;

/** Reads page after page, each after the last row so far, until it has `limit` rows or all. */
export async function allPages<Row>(
  read: (last: Row | undefined, limit: number) => Promise<Row[]>,
  limit = Number.POSITIVE_INFINITY,
  pageMax = PAGE_MAX,
): Promise<Row[]> {
  if (!(limit >= 0)) throw new InvalidArgument("limit must be 0 or more.", "Or leave it out.");
  const rows: Row[] = [];
  while (rows.length < limit) {
    const wanted = Math.min(pageMax, limit - rows.length);
    const page = await read(rows.at(-1), wanted);
    rows.push(...page);
    if (page.length < wanted) break;
  }
  return rows;
}
