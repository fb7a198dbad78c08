// A small chart of the latest samples. A time for which there is no sample is shaded.

import { h } from "../dom.js";
import { now, span } from "../format.js";
import { HISTORY_SECONDS } from "../vitals.js";

const [WIDTH, HEIGHT] = [300, 100];
const SHORTEST_SECONDS = 30;

/** Each of `series` has the `field` of a sample to draw, a `label` and a `tone`. */
export function chart({ title, series, format, bars = false }, all, isCurrent) {
  const end = now();
  const samples = all.filter(({ start }) => start > end - HISTORY_SECONDS);
  const seconds = Math.max(SHORTEST_SECONDS, end - (samples[0]?.start ?? end));
  const top = roundUp(Math.max(0, ...series.flatMap(({ field }) => samples.map((s) => s[field]))));
  const x = (time) => (WIDTH * (1 - (end - time) / seconds)).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);

  function marks({ field, tone }) {
    const known = samples.filter((sample) => sample[field] !== null);
    if (bars) {
      const strokes = known.map((sample) => `M${x(sample.time)} ${HEIGHT}V${y(sample[field])}`);
      return h("path.bars", { class: tone, d: strokes.join("") });
    }
    return unbroken(known).map((run) => {
      const points = run.map((sample) => `L${x(sample.time)} ${y(sample[field])}`);
      const line = `M${x(run[0].start)} ${y(run[0][field])}${points.join("")}`;
      const area = `${line}V${HEIGHT}H${x(run[0].start)}z`;
      return [h("path.area", { class: tone, d: area }), h("path.line", { class: tone, d: line })];
    });
  }

  const runs = unbroken(samples);
  const gaps = runs.flatMap((run, at) => {
    const until = runs[at + 1]?.[0].start ?? (isCurrent ? null : end);
    return until ? h("path.gap", { d: `M${x(run.at(-1).time)} 0V${HEIGHT}H${x(until)}V0z` }) : [];
  });
  const latest = isCurrent ? samples.at(-1) : null;
  const legend = series.map(({ field, label, tone }) =>
    h("span.key", { class: tone }, `${label} `, h("b", format(latest?.[field]))),
  );
  const rules = [0, HEIGHT / 2, HEIGHT].map((at) => h("line", { x2: WIDTH, y1: at, y2: at }));
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  const shaded = gaps.length > 0 && h("span", "grey: no data");
  return h(
    "figure.card.chart",
    { "aria-label": title },
    h("figcaption", h("h3", title), legend),
    h("div.scale", h("span", format(top)), h("span", "0")),
    h("svg", { ...frame, "aria-hidden": "true" }, gaps, rules, series.map(marks)),
    h("div.axis", h("span", `${span(seconds)} ago`), shaded, h("span", "now")),
  );
}

/** The samples in runs, in each of which one begins where the last ended. */
function unbroken(samples) {
  const runs = [];
  for (const sample of samples) {
    if (runs.at(-1)?.at(-1).time === sample.start) runs.at(-1).push(sample);
    else runs.push([sample]);
  }
  return runs;
}

function roundUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}
