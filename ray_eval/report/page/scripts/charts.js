// Draws line charts with uPlot. page/parts.py describes a `Chart`.

import { h, note, svg } from "elements";
import { recall, remember } from "link";

const DASHES = [[], [5, 4], [1.5, 3], [10, 3, 2, 3], [12, 6], [2, 7]];
const COLOURS = 8; // in page.css
const MOST_DOTS = 30;
const DIGIT = 7.7; // pixels, in the widest font
const LEAST_DRAG = 12; // pixels. A shorter one is a tap.
const MARGIN = 0.08; // of the curves' range, above and below
// uPlot's own log scale has no ticks between one whole number and the next.
const LOG = { distr: 100, fwd: Math.log, bwd: Math.exp };
const LOG_TICKS = { splits: (_, __, low, high) => logSplits(low, high), filter: (_, all) => all };

const styled = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const dashOf = (line) => DASHES[(line.dash ?? 0) % DASHES.length];
const precise = (value) =>
  Number(value.toPrecision(5)).toLocaleString("en", { maximumSignificantDigits: 5 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 5 })
  .format;

/** Only the curves in view decide it, so that no band or level flattens them. */
function rangeOf(low, high, isLog) {
  if (low == null) return [1, 2];
  const [from, to] = isLog ? [Math.log(low), Math.log(high)] : [low, high];
  const margin = MARGIN * (to - from || Math.abs(to) || 1);
  return [from - margin, to + margin].map(isLog ? Math.exp : Number);
}

/** Levels are dashed lines, and alarms are rings. */
function mark(plot, { levels, alarms }) {
  const { ctx, bbox } = plot;
  const [x, y] = ["x", "y"].map((scale) => (value) => plot.valToPos(value, scale, true));
  ctx.save();
  ctx.lineWidth = 2 * devicePixelRatio;
  ctx.strokeStyle = styled("bad");
  for (const [step, value] of alarms) {
    if (step < plot.scales.x.min || step > plot.scales.x.max) continue;
    ctx.beginPath();
    ctx.arc(x(step), y(value), 7 * devicePixelRatio, 0, 2 * Math.PI);
    ctx.stroke();
  }
  ctx.lineWidth = devicePixelRatio;
  ctx.strokeStyle = ctx.fillStyle = styled("faint");
  ctx.setLineDash([4 * devicePixelRatio, 4 * devicePixelRatio]);
  Object.assign(ctx, { textAlign: "right", textBaseline: "bottom" });
  for (const level of levels.filter((one) => isInView(plot, one))) {
    ctx.beginPath();
    ctx.moveTo(bbox.left, y(level.y));
    ctx.lineTo(bbox.left + bbox.width, y(level.y));
    ctx.stroke();
    ctx.fillText(level.label, bbox.left + bbox.width, y(level.y) - 2);
  }
  ctx.restore();
}

/** Marks each step that failed with a cross, which a dotted line ties to its run. */
function drawCrosses(plot, lines, colours) {
  const { ctx, scales, series } = plot;
  const arm = 5 * devicePixelRatio;
  const place = (step) =>
    plot.valToPos(Math.min(Math.max(step, scales.x.min), scales.x.max), "x", true);
  ctx.save();
  ctx.lineWidth = 2 * devicePixelRatio;
  for (const [n, { crosses = [] }] of lines.entries()) {
    for (const cross of series[n + 1].show ? crosses : []) {
      if (cross.x < scales.x.min || cross.x > scales.x.max) continue;
      const level = Math.min(Math.max(cross.y, scales.y.min), scales.y.max);
      const [x, y] = [place(cross.x), plot.valToPos(level, "y", true)];
      ctx.strokeStyle = colours[n];
      ctx.setLineDash([devicePixelRatio, 4 * devicePixelRatio]);
      ctx.stroke(new Path2D(`M${place(cross.from)} ${y}H${x}`));
      ctx.strokeStyle = styled("bad");
      ctx.setLineDash([]);
      for (const way of [arm, -arm]) {
        ctx.stroke(new Path2D(`M${x - arm} ${y - way}L${x + arm} ${y + way}`));
      }
    }
  }
  ctx.restore();
}

/** Colours repeat, so a line that would look like an earlier one takes the next dash. */
function toldApart(lines) {
  const taken = new Set();
  return lines.map((line) => {
    const colour = line.colour % COLOURS;
    let dash = line.dash ?? 0;
    while (taken.has(`${colour} ${dash}`)) dash++;
    taken.add(`${colour} ${dash}`);
    return { ...line, colour, dash };
  });
}

/** Draws each line's intervals as bars, a little apart so that none hides another. */
function drawBars(plot, lows, highs, colours) {
  const { ctx, bbox, data, series } = plot;
  const y = (value) => plot.valToPos(Math.max(value, plot.scales.y.min), "y", true);
  const gap = Math.min(2 * devicePixelRatio, bbox.width / data[0].length / lows.length / 3);
  ctx.save();
  ctx.beginPath();
  ctx.rect(0, bbox.top, ctx.canvas.width, bbox.height);
  ctx.clip();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([]);
  for (const [n, colour] of colours.entries()) {
    if (!series[n + 1].show) continue;
    Object.assign(ctx, { strokeStyle: colour, globalAlpha: 0.7 * series[n + 1].alpha });
    ctx.beginPath();
    for (const [at, position] of data[0].entries()) {
      if ([data[n + 1][at], lows[n][at], highs[n][at]].includes(null)) continue;
      if (position < plot.scales.x.min || position > plot.scales.x.max) continue;
      const x = plot.valToPos(position, "x", true) + gap * (n - (lows.length - 1) / 2);
      ctx.moveTo(x, y(lows[n][at]));
      ctx.lineTo(x, y(highs[n][at]));
    }
    ctx.stroke();
  }
  ctx.restore();
}

/** Draws a recipe's band, and a thin line for each of its runs. */
function drawRuns(plot, lines, colours) {
  const { ctx, bbox, series } = plot;
  const trace = (xs, ys) => {
    for (const [n, x] of xs.entries()) {
      if (ys[n] !== null) ctx.lineTo(plot.valToPos(x, "x", true), plot.valToPos(ys[n], "y", true));
    }
  };
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
  ctx.clip();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([]);
  for (const [n, { x, low, high, runs }] of lines.entries()) {
    if (!runs || !series[n + 1].show) continue;
    ctx.fillStyle = ctx.strokeStyle = colours[n];
    ctx.globalAlpha = 0.15 * series[n + 1].alpha;
    ctx.beginPath();
    trace([...x, ...x.toReversed()], [...low, ...high.toReversed()]);
    ctx.fill();
    ctx.globalAlpha *= 3;
    for (const run of runs) {
      ctx.beginPath();
      trace(run.x, run.y);
      ctx.stroke();
    }
  }
  ctx.restore();
}

/** Returns the edges of the recipes' bands, at the steps in view. */
function edgesInView({ scales: { x }, series }, lines) {
  const isShown = (step) => !(step < x.min || step > x.max);
  return lines
    .filter((line, n) => line.runs && series[n + 1].show)
    .flatMap((line) => line.x.flatMap((at, n) => (isShown(at) ? [line.low[n], line.high[n]] : [])));
}

const isInView = (plot, level) => plot.scales.y.min <= level.y && level.y <= plot.scales.y.max;

function optionsOf(chart, colours, hasBand) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: styled("faint"), font, labelFont: font, ticks: { show: false } };
  const values = (form) => (_, splits) => splits.map((at) => (at == null ? "" : form(at)));
  const isLog = chart.y_scale === "log";
  const steps = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11].flatMap((n) =>
    [1, 2, 5].map((m) => m * 10 ** n),
  );
  const gap = chart.has_bars ? 14 : 5;
  const edge = { stroke: "transparent", auto: false, spanGaps: true, points: { show: false } };
  const rangeWithLevels = (plot, low, high) => {
    const ys = [low, high, ...edgesInView(plot, chart.lines)].filter((y) => y != null);
    if (!ys.length) return rangeOf();
    ys.push(...chart.levels.filter((one) => one.is_kept).map((one) => one.y));
    const [least, most] = [Math.min, Math.max].map((pick) => ys.reduce((p, q) => pick(p, q)));
    return rangeOf(least, most, isLog);
  };
  return {
    padding: [12, 27, 0, 0], // for half of the widest step, such as 143.25K
    legend: { show: false },
    focus: { alpha: 0.15 },
    cursor: { y: false, points: { size: 8 } },
    scales: {
      x: {
        time: false,
        ...(chart.x_scale === "doubling" && {
          distr: 3,
          log: 2,
          range: (_, ...ends) => ends.slice(0, 2),
        }),
        ...(chart.x_scale === "log" && {
          ...LOG,
          range: (_, low, high) => rangeOf(low, high, true),
        }),
      },
      y: { range: rangeWithLevels, ...(isLog && LOG) },
    },
    axes: [
      {
        ...axis,
        label: chart.x_title,
        labelSize: 18,
        size: 26,
        space: 58,
        grid: { show: false },
        values: values(brief),
        ...(chart.has_bars && { splits: ownSplits, filter: (_, all) => all }),
        ...(chart.x_scale === "whole" && { incrs: steps }),
        ...(chart.x_scale === "log" && LOG_TICKS),
      },
      {
        ...axis,
        size: (_, labels) => gap + DIGIT * Math.max(6, ...(labels ?? []).map((one) => one.length)),
        gap,
        grid: { stroke: styled("line"), width: 1 },
        values: values((at) => (chart.is_share ? `${brief(100 * at)}%` : brief(at))),
        ...(isLog && LOG_TICKS),
      },
    ],
    series: [
      {},
      ...chart.lines.map((line, n) => ({
        stroke: colours[n],
        width: 2,
        dash: dashOf(line).map((length) => length * devicePixelRatio),
        spanGaps: true,
        points: { show: line.x.length <= MOST_DOTS, size: line.names ? 9 : 5, fill: colours[n] },
      })),
      ...(hasBand ? [{ ...edge }, { ...edge }] : []),
    ],
    bands: hasBand ? [{ series: [3, 2], fill: `${colours[0]}1c` }] : [],
  };
}

/** Returns the data's own positions, or every few of them where there is little room. */
function ownSplits({ data: [xs], width, scales: { x } }) {
  const shown = xs.filter((at) => x.min <= at && at <= x.max);
  const every = Math.ceil((60 * shown.length) / width);
  return shown.filter((_, n) => (shown.length - 1 - n) % every === 0);
}

/** Returns round numbers, about evenly spaced on a log scale. */
function logSplits(low, high) {
  if (high > 20 * low) {
    const first = Math.floor(Math.log10(low));
    const powers = Array.from({ length: Math.log10(high) - first + 1 }, (_, n) => first + n);
    const factors = high > 1000 * low ? [1] : [1, 3];
    const splits = powers.flatMap((power) => factors.map((factor) => factor * 10 ** power));
    return splits.filter((split) => low <= split && split <= high);
  }
  const even = [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => low * (high / low) ** share);
  const rounded = (value) => {
    const unit = 10 ** Math.floor(Math.log10(value * Math.min(Math.log(high / low) / 8, 1)));
    return Math.round(value / unit) * unit;
  };
  return [...new Set(even.map(rounded))];
}

// A canvas does not follow the style sheet.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const area of document.querySelectorAll(".plot")) area.dispatchEvent(new Event("recolour"));
});

export function chart(id, given) {
  const chart = { levels: [], alarms: [], ...given, lines: toldApart(given.lines) };
  const { lines } = chart;
  const failed = lines.map((line) => line.crosses?.map((cross) => cross.x) ?? []);
  const xs = [...new Set(lines.flatMap((line, n) => [...line.x, ...failed[n]]))];
  xs.sort((a, b) => a - b);
  const along = (line, name) => {
    const values = new Map(line.x.map((x, n) => [x, line[name]?.[n]]));
    return xs.map((x) => values.get(x) ?? null);
  };
  const [ys, lows, highs, names] = ["y", "low", "high", "names"].map((name) =>
    lines.map((one) => along(one, name)),
  );
  // Bands that overlap would read as a tie, which only a paired comparison can tell.
  const hasBand = lines.length === 1 && Boolean(lines[0].low) && !lines[0].runs && !chart.has_bars;
  const figure = chart.format ?? precise;
  const hidden = new Set(recall(`${id}.hide`)?.split(",").map(Number));
  let plot;
  let touched; // The point stays chosen while the finger goes to a button.

  const at = h("p", { class: "readout", "aria-live": "polite" });
  const beyond = note();
  const readings = lines.map(() => h("b"));
  function read(index) {
    at.textContent = index == null ? "" : `${chart.x_title} ${xs[index].toLocaleString("en")}`;
    for (const [n, reading] of readings.entries()) {
      const [y, low, high] = [ys, lows, highs].map((all) => all[n][index]);
      const ends = low == null || high == null ? "" : ` (${figure(low)} to ${figure(high)})`;
      reading.textContent = y == null ? "" : [names[n][index], figure(y) + ends].join(" ").trim();
      if (failed[n].includes(xs[index])) reading.append(y == null ? "failed" : ", failed");
    }
  }
  function toggle({ currentTarget: button }, n) {
    if (!hidden.delete(n)) hidden.add(n);
    button.setAttribute("aria-pressed", !hidden.has(n));
    plot.setSeries(n + 1, { show: !hidden.has(n) });
    remember(`${id}.hide`, [...hidden].join());
  }
  const legend = lines.map((line, n) => {
    const state = { "aria-pressed": `${!hidden.has(n)}`, onclick: (event) => toggle(event, n) };
    const [on, off] = [n + 1, null].map((own) => () => plot?.setSeries(own, { focus: true }));
    const picking = { onpointerenter: on, onfocus: on, onpointerleave: off, onblur: off };
    const style = `stroke: var(--series-${line.colour})`;
    const looks = { style, "stroke-dasharray": dashOf(line).join() || false };
    const sample = svg("svg", {}, svg("path", { d: "M0 5H24", ...looks }));
    return h("li", {}, h("button", { ...state, ...picking }, sample, line.label), readings[n]);
  });

  /** Works by points and not by distance, so that it suits any scale. */
  function zoom(factor) {
    const [first, last] = plot.series[0].idxs;
    const width = Math.min(Math.max(Math.round((last - first) * factor), 1), xs.length - 1);
    showPoints((plot.cursor.idx ?? touched ?? (first + last) >> 1) - (width >> 1), width);
  }
  function showPoints(first, width) {
    const from = Math.max(Math.min(first, xs.length - 1 - width), 0);
    plot.setScale("x", { min: xs[from], max: xs[from + width] });
  }
  function step(way) {
    const [first, last] = plot.series[0].idxs;
    const index = Math.min(Math.max((plot.cursor.idx ?? first - way) + way, 0), xs.length - 1);
    if (index < first || index > last) plot.batch(() => showPoints(first + way, last - first));
    plot.setCursor({ left: plot.valToPos(xs[index], "x"), top: plot.height / 3 });
  }
  /** uPlot knows only the mouse. A tap reads a point, and a drag zooms to the points it spans. */
  function onpointerdown(down) {
    touched = null;
    if (down.pointerType === "mouse") return;
    const box = plot.over.getBoundingClientRect();
    const ends = (event) =>
      [down, event]
        .map(({ clientX }) => Math.min(Math.max(clientX - box.left, 0), box.width))
        .sort((a, b) => a - b);
    const select = (left, right) =>
      plot.setSelect({ left, width: right - left, top: 0, height: box.height }, false);
    area.onpointermove = (event) => select(...ends(event));
    area.onpointercancel = () => {
      area.onpointermove = area.onpointerup = null;
      select(0, 0);
    };
    area.onpointerup = (event) => {
      area.onpointercancel();
      const [left, right] = ends(event);
      const [first, last] = [left, right].map((end) => plot.posToIdx(end));
      if (right - left >= LEAST_DRAG) return showPoints(first, Math.max(last - first, 1));
      touched = last;
      plot.setCursor({ left: plot.valToPos(xs[last], "x"), top: plot.height / 3 });
    };
  }
  const keys = {
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    "+": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => zoom(Infinity),
  };
  function onkeydown(event) {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  }
  const tools = [
    ["+", "Zoom in"],
    ["-", "Zoom out"],
    ["0", "Show all"],
  ].map(([key, label], n) =>
    h("button", { onclick: keys[key], "aria-label": label, title: `${label} (${key})` }, "+−↺"[n]),
  );

  function noteScales() {
    const { min, max } = plot.scales.x;
    const isZoomed = min > xs[0] || max < xs.at(-1);
    remember(`${id}.zoom`, isZoomed && `${min}~${max}`);
    const far = chart.levels.filter((level) => !isInView(plot, level));
    const listed = far.map((level) => `${level.label} ${figure(level.y)}`).join(", ");
    beyond.textContent = listed && `Off the scale: ${listed}.`;
  }
  function create(size) {
    const colours = lines.map((line) => styled(`series-${line.colour}`));
    const options = optionsOf(chart, colours, hasBand);
    for (const n of hidden) if (lines[n]) options.series[n + 1].show = false;
    const [min, max] = recall(`${id}.zoom`)?.split("~").map(Number) ?? [];
    if (min < max) Object.assign(options.scales.x, { min, max });
    const hooks = {
      drawAxes: [(drawn) => drawRuns(drawn, lines, colours)],
      draw: [
        () => mark(plot, chart),
        () => drawCrosses(plot, lines, colours),
        () => chart.has_bars && drawBars(plot, lows, highs, colours),
      ],
      setScale: [noteScales],
      setCursor: [() => read(plot.cursor.idx)],
    };
    const data = [xs, ...ys, ...(hasBand ? [lows[0], highs[0]] : [])];
    plot = new uPlot({ ...options, ...size, hooks }, data, area);
  }

  const label = `${chart.title}: ${chart.y_title}. Arrow keys read the values, and + and - zoom.`;
  const area = h("div", {
    class: "plot",
    tabindex: 0,
    role: "application",
    "aria-label": label,
    onkeydown,
    onpointerdown,
  });
  const watcher = new ResizeObserver(([{ contentRect }]) => {
    const { width, height } = contentRect;
    if (!area.isConnected) plot?.destroy();
    else if (plot) plot.setSize({ width, height });
    else create({ width, height });
  });
  watcher.observe(area);
  area.addEventListener("recolour", () => {
    if (!plot) return;
    plot.destroy();
    create({ width: area.clientWidth, height: area.clientHeight });
  });
  return h(
    "figure",
    { id, class: chart.has_bars ? "card chart wide tall" : "card chart" },
    h("header", {}, h("h3", {}, chart.title, h("small", {}, chart.y_title)), h("div", {}, tools)),
    area,
    at,
    h("ul", { class: "legend" }, legend),
    beyond,
    chart.note && note(chart.note),
  );
}
