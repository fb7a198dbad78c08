// A small chart of the latest samples.

import { h } from "../dom.js";
import { span } from "../format.js";

const [WIDTH, HEIGHT] = [300, 100];
const SHORTEST_SECONDS = 30;

/** Each of `series` has the `field` of a sample to draw, a `label` and a `tone`. */
export function chart({ title, series, format, bars = false }, samples) {
  const end = samples.at(-1)?.time ?? 0;
  const seconds = Math.max(SHORTEST_SECONDS, end - (samples[0]?.time ?? 0));
  const top = roundUp(Math.max(0, ...series.flatMap(({ field }) => samples.map((s) => s[field]))));
  const x = (sample) => (WIDTH * (1 - (end - sample.time) / seconds)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);

  function marks({ field, tone }) {
    const known = samples.filter((sample) => sample[field] !== null);
    if (bars) {
      const strokes = known.map((sample) => `M${x(sample)} ${HEIGHT}V${y(sample[field])}`);
      return h("path.bars", { class: tone, d: strokes.join("") });
    }
    if (known.length < 2) return null;
    const line = `M${known.map((sample) => `${x(sample)} ${y(sample[field])}`).join("L")}`;
    const area = `${line}V${HEIGHT}H${x(known[0])}z`;
    return [h("path.area", { class: tone, d: area }), h("path.line", { class: tone, d: line })];
  }

  const legend = series.map(({ field, label, tone }) =>
    h("span.key", { class: tone }, `${label} `, h("b", format(samples.at(-1)?.[field]))),
  );
  const rules = [0, HEIGHT / 2, HEIGHT].map((at) => h("line", { x2: WIDTH, y1: at, y2: at }));
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return h(
    "figure.card.chart",
    { "aria-label": title },
    h("figcaption", h("h2", title), legend),
    h("div.scale", h("span", format(top)), h("span", "0")),
    h("svg", { ...frame, "aria-hidden": "true" }, rules, series.map(marks)),
    h("div.axis", h("span", `${span(seconds)} ago`), h("span", "now")),
  );
}

function roundUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}
