import { duration, legendEntry, shape, update } from "./dom.js";

const PERCENTILES = ["p99", "p90", "p50"];
const BRIDGED_SLOTS = 4; // a chart's line is interrupted at a gap of more slots than this
const MARGIN = { left: 52, right: 8, top: 10, bottom: 22 };

for (const legend of document.querySelectorAll(".percentiles")) {
  legend.append(...PERCENTILES.toReversed().map((name) => legendEntry(name, `var(--${name})`)));
}

// `slots` has percentiles or null for each few seconds, oldest first. The SLO `limit` is drawn if the data is near it.
export function drawChart(svg, slots, slotSeconds, limit, endLabel) {
  const { width, height } = svg.getBoundingClientRect();
  const highest = Math.max(...slots.map((slot) => slot?.p99 ?? 0)) || limit;
  const ceiling = Math.max(highest, limit < 3 * highest ? limit : 0);
  const step = roundStep(ceiling / 4);
  const levels = Math.ceil(ceiling / step);
  const x = (index) => MARGIN.left + (index / (slots.length - 1)) * (width - MARGIN.left - MARGIN.right);
  const y = (seconds) => MARGIN.top + (1 - seconds / (levels * step)) * (height - MARGIN.top - MARGIN.bottom);
  const level = (seconds, name) => shape("path", { class: name, d: `M${x(0)} ${y(seconds)}H${x(slots.length - 1)}` });
  const label = (left, top, anchor, text) => shape("text", { x: left, y: top, "text-anchor": anchor }, text);

  const parts = [];
  for (let number = 0; number <= levels; number++) {
    const seconds = number * step;
    parts.push(level(seconds, "grid"), label(x(0) - 8, y(seconds) + 4, "end", number ? duration(seconds) : "0"));
  }
  for (let index = slots.length - 1, minutes = 0; index >= 0; index -= 60 / slotSeconds, minutes++) {
    parts.push(label(x(index), height - 4, minutes ? "middle" : "end", minutes ? `−${minutes} min` : endLabel));
  }
  if (limit <= levels * step) {
    parts.push(level(limit, "limit"), label(x(0) + 4, y(limit) + (y(limit) < 20 ? 13 : -5), "start", "limit"));
  }
  for (const name of PERCENTILES) {
    const points = slots.map((slot, index) => slot && `${x(index)} ${y(slot[name])}`);
    const follows = (index) => points.slice(Math.max(0, index - BRIDGED_SLOTS), index).some(Boolean);
    const moves = points.map((point, index) => (point ? `${follows(index) ? "L" : "M"}${point}` : ""));
    const dots = points.map((point) => (point ? `M${point}h0` : ""));
    parts.push(shape("path", { class: `line ${name}`, d: moves.join("") }));
    parts.push(shape("path", { class: `line dots ${name}`, d: dots.join("") }));
  }
  update(svg, parts);
  const latest = slots.findLast(Boolean);
  svg.ariaLabel = latest ? `Latest median: ${duration(latest.p50)}.` : "Nothing measured yet.";
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}
