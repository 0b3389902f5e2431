// Draws a gate's candidates by size and KLD. page/parts.py describes a `Frontier`.
// It is SVG, since uPlot has neither marks of several shapes nor names beside them.

import { h, svg } from "elements";
import { placeLabels } from "labels";

const MARGIN = { top: 12, right: 8, bottom: 42, left: 60 };
const STRIP = 30; // the height of the row for a KLD that is too small for the log axis
const INSET = 26; // between the outermost marks and the plot's edge
const NEAR = 40; // how far from a mark the pointer still reads it
const SHAPES = {
  pass: "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0",
  inconclusive: "M0-6.5 6 4.5H-6Z",
  fail: "M-4-6 0-2 4-6 6-4 2 0 6 4 4 6 0 2-4 6-6 4-2 0-6-4Z",
};

const plain = (value) => Number(value.toPrecision(6));
const kldText = (value) => (value < 1e-4 ? plain(value).toExponential() : `${plain(value)}`);

function sizeText(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes) / 3), 4);
  return `${plain(bytes / 1000 ** power)} ${["B", "KB", "MB", "GB", "TB"][power]}`;
}

/** Puts the least of the values at `from`, and the greatest at `to`. */
function logScale(values, leastRatio, from, to) {
  const [least, most] = [Math.min(...values), Math.max(...values)].map(Math.log);
  const span = Math.max(most - least, Math.log(leastRatio));
  const start = (least + most - span) / 2;
  const scale = (value) => from + ((Math.log(value) - start) / span) * (to - from);
  scale.valueAt = (place) => Math.exp(start + ((place - from) / (to - from)) * span);
  return scale;
}

/** Returns as many round numbers between two places as can stand `gap` apart. */
function ticksOf(scale, places, gap) {
  const [low, high] = places.map(scale.valueAt);
  const power = Math.floor(Math.log10(low));
  const powers = Array.from({ length: Math.log10(high) - power + 1 }, (_, n) => power + n);
  const times = (factors, every = 1) =>
    powers.filter((n) => n % every === 0).flatMap((n) => factors.map((m) => m * 10 ** n));
  const evenly = (step) => Array.from({ length: 12 }, (_, n) => (Math.ceil(low / step) + n) * step);
  const steps = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5].map((m) => m * 10 ** power);
  const choices = [
    ...steps.filter((step) => high - low < 12 * step && high < 4 * low).map(evenly),
    ...[[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]].map((factors) => times(factors)),
    times([1], 2),
  ].map((ticks) => ticks.filter((tick) => low <= tick && tick <= high));
  const fits = (ticks) =>
    ticks.slice(1).every((tick, n) => Math.abs(scale(tick) - scale(ticks[n])) >= gap);
  return choices.find(fits) ?? [];
}

const line = (style, x1, y1, x2, y2) => svg("line", { class: style, x1, y1, x2, y2 });
const text = (style, x, y, words) => svg("text", { class: style, x, y }, words);
const shape = (verdict) => svg("path", { class: "shape", d: SHAPES[verdict] });
const ring = () => svg("circle", { class: "ring", r: 11 });
const styleOf = (point) =>
  [point.verdict, point.is_beaten && "beaten", point.is_chosen && "chosen"]
    .filter(Boolean)
    .join(" ");

function scalesOf({ points, limit, floor }, box) {
  const hasStrip = points.some((point) => point.kld < floor);
  const bottom = box.bottom - (hasStrip ? STRIP : 0);
  const ends = points
    .filter((one) => one.kld >= floor)
    .flatMap((one) => [one.kld, one.low, one.high]);
  const klds = [...ends, limit].filter((kld) => kld >= floor);
  const sizes = points.map((point) => point.size);
  const x = logScale(sizes, 1.05, box.left + INSET, box.right - INSET);
  const y = logScale(klds.length ? klds : [10 * floor], 4, bottom - INSET, box.top + INSET);
  return { x, y, bottom, hasStrip };
}

function axesOf(frontier, box, { x, y, bottom, hasStrip }) {
  const { left, right, top } = box;
  const middle = (top + bottom) / 2;
  return [
    ticksOf(y, [bottom - 6, top + 6], 34).map((kld) => [
      line("grid", left, y(kld), right, y(kld)),
      text("tick end", left - 6, y(kld), kldText(kld)),
    ]),
    ticksOf(x, [left, right - 20], 54).map((size) => [
      line("grid", x(size), top, x(size), box.bottom),
      text("tick middle", x(size), box.bottom + 13, sizeText(size)),
    ]),
    hasStrip && [
      line("axis", left, bottom, right, bottom),
      text("tick end", left - 6, bottom + STRIP / 2, `< ${kldText(frontier.floor)}`),
    ],
    line("axis", left, box.bottom, right, box.bottom),
    text("tick middle", (right + MARGIN.right) / 2, box.bottom + 33, frontier.x_title),
    svg(
      "g",
      { transform: `translate(10 ${middle}) rotate(-90)` },
      text("tick middle", 0, 0, "KLD"),
    ),
  ];
}

function limitOf(limit, box, { y, bottom }) {
  const [width, height] = [box.right - box.left, bottom - y(limit)];
  return [
    svg("rect", { class: "within", x: box.left, y: y(limit), width, height }),
    line("limit", box.left, y(limit), box.right, y(limit)),
  ];
}

function markOf(point, { y, bottom }) {
  const [low, high] = [point.low, point.high].map((end) => Math.min(y(end), bottom) - point.y);
  const hasInterval = point.low !== null && point.high !== null && point.y < bottom;
  return svg(
    "g",
    { class: `mark ${styleOf(point)}`, transform: `translate(${point.x} ${point.y})` },
    hasInterval &&
      svg("path", { class: "interval", d: `M-3 ${high}h6M0 ${high}V${low}M-3 ${low}h6` }),
    ring(),
    shape(point.verdict),
  );
}

/** Draws into `area`, and returns the points, each with its place and its `mark`. */
function draw(frontier, area) {
  const { clientWidth: width, clientHeight: height } = area;
  const { top, left } = MARGIN;
  const box = { top, left, right: width - MARGIN.right, bottom: height - MARGIN.bottom };
  const scales = scalesOf(frontier, box);
  const points = frontier.points.map((point) => ({
    ...point,
    x: scales.x(point.size),
    y: point.kld < frontier.floor ? scales.bottom + STRIP / 2 : scales.y(point.kld),
  }));
  for (const point of points) point.mark = markOf(point, scales);

  const weight = (point) => 2 * point.is_chosen + !point.is_beaten;
  const foremost = points.toSorted((a, b) => weight(b) - weight(a));
  const joined = points.filter((point) => !point.is_beaten);
  const labels = foremost.map((point) => ({
    ...point,
    element: text(`label ${styleOf(point)}`, 0, 0, point.label),
  }));
  const rule = frontier.limit && scales.y(frontier.limit);
  const ruleLabel =
    rule && text("rule end", box.right - 4, rule - 9, `KLD limit ${frontier.limit}`);
  const leaders = svg("g");
  area.replaceChildren(
    svg(
      "svg",
      { width, height, "aria-hidden": true },
      axesOf(frontier, box, scales),
      rule && limitOf(frontier.limit, box, scales),
      svg("polyline", { class: "joined", points: joined.map(({ x, y }) => `${x},${y}`).join(" ") }),
      leaders,
      foremost.map((point) => point.mark).reverse(),
      ruleLabel,
      labels.map((label) => label.element),
    ),
  );
  const taken = points.map(({ x, y, mark }) => {
    const own = mark.querySelector(".interval")?.getBBox();
    return own && { x: x + own.x, y: y + own.y, width: own.width, height: own.height };
  });
  const lines = joined.slice(1).map((point, n) => [joined[n], point]);
  if (rule) lines.push([box.left, box.right].map((x) => ({ x, y: rule })));
  const ends = placeLabels(labels, box, [ruleLabel?.getBBox(), ...taken].filter(Boolean), lines);
  leaders.append(...ends.map((both) => line("leader", ...both)));
  return points;
}

function keyOf({ points, ring_title }) {
  const item = (style, words, ...drawn) =>
    h("li", {}, svg("svg", { viewBox: "-12 -12 24 24" }, svg("g", { class: style }, drawn)), words);
  const has = (is) => points.some(is);
  const beaten = points.find((point) => point.is_beaten);
  return h(
    "ul",
    { class: "key" },
    has((one) => one.is_chosen) && item("pass chosen", ring_title, ring(), shape("pass")),
    Object.keys(SHAPES)
      .filter((verdict) => has((one) => one.verdict === verdict))
      .map((verdict) => item(verdict, verdict, shape(verdict))),
    beaten &&
      item(`${beaten.verdict} beaten`, "hollow: another beats it on both", shape(beaten.verdict)),
    item("", "frontier", line("joined", -11, 0, 11, 0)),
    has((one) => one.low !== null) &&
      item("", "95% interval", svg("path", { class: "interval", d: "M-3-8h6M0-8V8M-3 8h6" })),
  );
}

export function drawFrontier(place) {
  const frontier = JSON.parse(place.dataset.frontier);
  const hint = "Point at a mark, or use the arrow keys in the chart, to read it.";
  const readout = h("p", { class: "readout", "aria-live": "polite" }, hint);
  let [points, current] = [[], -1];

  function read(index) {
    current = index;
    for (const [n, { mark }] of points.entries()) mark.classList.toggle("read", n === index);
    const point = points[index];
    readout.replaceChildren(...(point ? [h("b", {}, point.name), ` ${point.reading}`] : [hint]));
  }
  function onpointermove({ clientX, clientY }) {
    const { left, top } = area.getBoundingClientRect();
    const distances = points.map(({ x, y }) => Math.hypot(left + x - clientX, top + y - clientY));
    read(distances.indexOf(Math.min(...distances, NEAR)));
  }
  function onkeydown(event) {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!way || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    read(Math.min(Math.max(current + way, 0), points.length - 1));
  }
  const area = h("div", {
    class: "scatter",
    style: `height:${Math.min(280 + 12 * frontier.points.length, 540)}px`,
    tabindex: 0,
    role: "application",
    "aria-label": "Size against KLD. Arrow keys read the candidates, from the smallest.",
    onpointermove,
    onpointerdown: onpointermove,
    onkeydown,
  });
  new ResizeObserver(() => {
    if (!area.isConnected) return;
    points = draw(frontier, area);
    read(current);
  }).observe(area);
  place.replaceWith(keyOf(frontier), area, readout);
}
