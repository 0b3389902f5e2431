// Draws line charts with uPlot. page/parts.py describes a `Chart`.

import { h, note } from "elements";
import { recall, remember } from "link";

const HEIGHT = 260;
const MOST_DOTS = 30;
const MARGIN = 0.08; // of the curves' range, above and below

const styled = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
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

const isInView = (plot, level) => plot.scales.y.min <= level.y && level.y <= plot.scales.y.max;

function optionsOf(chart, colours, hasBand) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  const axis = { stroke: styled("faint"), font, labelFont: font, ticks: { show: false } };
  const values = (form) => (_, splits) => splits.map((at) => (at == null ? "" : form(at)));
  const isLog = chart.y_scale === "log";
  const steps = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11].flatMap((n) =>
    [1, 2, 5].map((m) => m * 10 ** n),
  );
  const edge = { stroke: "transparent", auto: false, spanGaps: true, points: { show: false } };
  const rangeWithLevels = (_, low, high) => {
    const ys = [low, high, ...chart.levels.filter((one) => one.is_kept).map((one) => one.y)];
    return low == null ? rangeOf() : rangeOf(Math.min(...ys), Math.max(...ys), isLog);
  };
  return {
    height: HEIGHT,
    padding: [12, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { size: 8 } },
    scales: {
      x: {
        time: false,
        ...(chart.x_scale === "doubling" && {
          distr: 3,
          log: 2,
          range: (_, ...ends) => ends.slice(0, 2),
        }),
      },
      // Its own log scale has no ticks between one whole number and the next.
      y: { range: rangeWithLevels, ...(isLog && { distr: 100, fwd: Math.log, bwd: Math.exp }) },
    },
    axes: [
      {
        ...axis,
        label: chart.x_title,
        labelSize: 18,
        size: 26,
        grid: { show: false },
        values: values(brief),
        ...(chart.x_scale === "whole" && { incrs: steps }),
      },
      {
        ...axis,
        size: 52,
        grid: { stroke: styled("line"), width: 1 },
        values: values((at) => (chart.is_share ? `${brief(100 * at)}%` : brief(at))),
        ...(isLog && {
          splits: (_, __, low, high) => logSplits(low, high),
          filter: (_, all) => all,
        }),
      },
    ],
    series: [
      {},
      ...chart.lines.map((line, n) => ({
        stroke: colours[n],
        width: 2,
        dash: line.is_dashed ? [5, 4] : [],
        spanGaps: true,
        points: { show: line.x.length <= MOST_DOTS, size: 5, fill: colours[n] },
      })),
      ...(hasBand ? [{ ...edge }, { ...edge }] : []),
    ],
    bands: hasBand ? [{ series: [3, 2], fill: `${colours[0]}1c` }] : [],
  };
}

/** Returns round numbers, about evenly spaced on a log scale. */
function logSplits(low, high) {
  const even = [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => low * (high / low) ** share);
  const rounded = (value) => {
    const unit = 10 ** Math.floor(Math.log10(value * Math.min(Math.log(high / low) / 8, 1)));
    return Math.round(value / unit) * unit;
  };
  return [...new Set(even.map(rounded))];
}

export function chart(id, given) {
  const chart = { levels: [], alarms: [], ...given };
  const { lines } = chart;
  const xs = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const along = (line, name) => {
    const values = new Map(line.x.map((x, n) => [x, line[name]?.[n]]));
    return xs.map((x) => values.get(x) ?? null);
  };
  const [ys, lows, highs] = ["y", "low", "high"].map((name) =>
    lines.map((one) => along(one, name)),
  );
  // Bands that overlap would read as a tie, which only a paired comparison can tell.
  const hasBand = lines.length === 1 && Boolean(lines[0].low);
  const colours = lines.map((line, n) => styled(`series-${line.colour ?? n}`));
  const figure = chart.format ?? precise;
  const hidden = new Set(recall(`${id}.hide`)?.split(",").map(Number));
  let plot;

  const at = h("p", { class: "readout", "aria-live": "polite" });
  const beyond = note();
  const readings = lines.map(() => h("b"));
  function read(index) {
    at.textContent = index == null ? "" : `${chart.x_title} ${xs[index].toLocaleString("en")}`;
    for (const [n, reading] of readings.entries()) {
      const [y, low, high] = [ys, lows, highs].map((all) => all[n][index]);
      const ends = low == null || high == null ? "" : ` (${figure(low)} to ${figure(high)})`;
      reading.textContent = y == null ? "" : figure(y) + ends;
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
    const looks = { style: `--c:${colours[n]}`, class: line.is_dashed && "dashed" };
    return h("li", {}, h("button", { ...state, ...looks }, line.label), readings[n]);
  });

  /** Works by points and not by distance, so that it suits any scale. */
  function zoom(factor) {
    const [first, last] = plot.series[0].idxs;
    const width = Math.min(Math.max(Math.round((last - first) * factor), 1), xs.length - 1);
    showPoints((plot.cursor.idx ?? (first + last) >> 1) - (width >> 1), width);
  }
  function showPoints(first, width) {
    const from = Math.max(Math.min(first, xs.length - 1 - width), 0);
    plot.setScale("x", { min: xs[from], max: xs[from + width] });
  }
  function step(way) {
    const [first, last] = plot.series[0].idxs;
    const index = Math.min(Math.max((plot.cursor.idx ?? first - way) + way, 0), xs.length - 1);
    if (index < first || index > last) plot.batch(() => showPoints(first + way, last - first));
    plot.setCursor({ left: plot.valToPos(xs[index], "x"), top: HEIGHT / 3 });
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
  function create(width) {
    const options = optionsOf(chart, colours, hasBand);
    for (const n of hidden) if (lines[n]) options.series[n + 1].show = false;
    const [min, max] = recall(`${id}.zoom`)?.split("~").map(Number) ?? [];
    if (min < max) Object.assign(options.scales.x, { min, max });
    const hooks = {
      draw: [() => mark(plot, chart)],
      setScale: [noteScales],
      setCursor: [() => read(plot.cursor.idx)],
    };
    const data = [xs, ...ys, ...(hasBand ? [lows[0], highs[0]] : [])];
    plot = new uPlot({ ...options, width, hooks }, data, area);
  }

  const label = `${chart.title}: ${chart.y_title}. Arrow keys read the values, and + and - zoom.`;
  const area = h("div", {
    class: "plot",
    tabindex: 0,
    role: "application",
    "aria-label": label,
    onkeydown,
  });
  const watcher = new ResizeObserver(
    ([
      {
        contentRect: { width },
      },
    ]) => {
      if (!area.isConnected) plot?.destroy();
      else if (plot) plot.setSize({ width, height: HEIGHT });
      else create(width);
    },
  );
  watcher.observe(area);
  return h(
    "figure",
    { id, class: "card chart" },
    h("header", {}, h("h3", {}, chart.title, h("small", {}, chart.y_title)), h("div", {}, tools)),
    area,
    at,
    h("ul", { class: "legend" }, legend),
    beyond,
    chart.note && note(chart.note),
  );
}
