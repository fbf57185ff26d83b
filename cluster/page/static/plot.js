// A line plot of the last few minutes. A sample is {at: seconds, [series]: number or null}.

import { count, show, svg } from "./dom.js";

export const LONGEST_SPAN = 300;
const MARGIN = { left: 46, right: 4, top: 8, bottom: 20 };

// The axis has a line at its middle, so its top is twice a round number.
function roundTop(highest) {
  const half = Math.max(highest / 2, 1);
  const power = 10 ** Math.floor(Math.log10(half));
  return 2 * power * [1, 2, 3, 5, 10].find((step) => step * power >= half);
}

// An unknown value breaks the line: it is not a zero.
function runs(samples, name) {
  const found = [[]];
  for (const sample of samples) {
    if (sample[name] == null) found.push([]);
    else found.at(-1).push(sample);
  }
  return found.filter((run) => run.length > 1);
}

export function plot(target, samples, names) {
  const { width, height } = target.getBoundingClientRect();
  const now = samples.at(-1).at;
  const span = [60, 120].find((seconds) => seconds >= now - samples[0].at) ?? LONGEST_SPAN;
  const top = roundTop(Math.max(...samples.flatMap((s) => names.map((name) => s[name] ?? 0))));
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, height - MARGIN.bottom];
  const x = (at) => (right - ((now - at) / span) * (right - left)).toFixed(1);
  const y = (value) => (floor - (value / top) * (floor - MARGIN.top)).toFixed(1);
  const label = (text, at, anchor) => svg("text", { ...at, "text-anchor": anchor }, text);

  const axes = [0, top / 2, top].flatMap((value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    label(count(value), { x: left - 8, y: y(value), dy: 4 }, "end"),
  ]);
  const lines = names.flatMap((name) =>
    runs(samples, name).flatMap((run) => {
      const points = run.map((sample) => `${x(sample.at)},${y(sample[name])}`).join(" ");
      const area = `${x(run[0].at)},${floor} ${points} ${x(run.at(-1).at)},${floor}`;
      return [
        svg("polygon", { class: `area ${name}`, points: area }),
        svg("polyline", { class: `line ${name}`, points }),
      ];
    }),
  );
  show(
    target,
    ...axes,
    label(`${span / 60} min ago`, { x: left, y: height - 4 }, "start"),
    label("now", { x: right, y: height - 4 }, "end"),
    ...lines,
  );
}
