// Draws training curves: a chart for each text, with a line for each series or recipe.

import { chart } from "charts";
import { chooser, h, section } from "elements";
import { MEASURES, written } from "figures";
import { groupBy, sum } from "statistics";
import { boards, isTask, results } from "store";

const MOST_LINES = 8;
const MOST_BOARDS = 12;
const SETTINGS = ["cut", "dtype", "engine", "options", "tokenizer_fingerprint"];
// The first two move long before accuracy does.
const OF_TASKS = ["answer_bpb", "answer_share", "acc"];

const isStep = (result) => result.board && result.series && result.step !== null;

/** A line joins only results that were scored alike. Those with a regression come first. */
function curvesOf(steps) {
  const alike = (one) => ["series", ...SETTINGS].map((name) => one[name]).join("\n");
  const curves = [...groupBy(steps, alike).values()].filter((curve) => curve.length > 1);
  const hasRegressed = (curve) => curve.some((one) => one.has_regressed);
  curves.sort((a, b) => hasRegressed(b) - hasRegressed(a));
  return curves.map((curve) => curve.sort((a, b) => a.step - b.step));
}

/** Groups the runs of each recipe. Any other curve is a group of its own. */
function recipesOf(curves) {
  const alike = ([one]) =>
    [one.recipe ?? one.series, ...SETTINGS.map((name) => one[name])].join("\n");
  return [...groupBy(curves, alike).values()];
}

/** Gives a recipe its runs' mean, in a band from the lowest run to the highest. */
function lineOf(runs, measure) {
  const of = (curve, name) => curve.map((one) => one[name]);
  if (runs.length === 1) {
    const names = ["step", measure, `${measure}_low`, `${measure}_high`];
    const [x, y, low, high] = names.map((name) => of(runs[0], name));
    return { x, y, low, high };
  }
  const known = runs.flat().filter((one) => one[measure] !== null);
  const steps = [...groupBy(known, (one) => one.step)].sort(([a], [b]) => a - b);
  const each = (pick) => steps.map(([, own]) => pick(of(own, measure)));
  // Where a run is missing, the mean would jump by that run's luck.
  const mean = (values) => (values.length < runs.length ? null : sum(values) / values.length);
  return {
    x: steps.map(([step]) => step),
    y: each(mean),
    low: each((values) => Math.min(...values)),
    high: each((values) => Math.max(...values)),
    runs: runs.map((curve) => ({ x: of(curve, "step"), y: of(curve, measure) })),
  };
}

function notesOn(recipes, shown, measure) {
  const drawn = shown.flat();
  const hasBands = drawn.length > shown.length;
  const steps = (is) => [
    ...new Set(
      drawn
        .flat()
        .filter(is)
        .map((one) => one.step),
    ),
  ];
  const at = (words, some) =>
    some.length > 0 && `${words} at step ${some.slice(0, 10).join(", ")}${some[10] ? ", …" : "."}`;
  const tokenizers = new Set(drawn.map(([first]) => first.tokenizer_fingerprint));
  return [
    hasBands && "A recipe's line is the mean of its runs, and its band reaches across them.",
    measure === "ppl" && tokenizers.size > 1 && "Perplexities compare only within one tokenizer.",
    at(
      "No value to draw",
      steps((one) => one[measure] === null),
    ),
    at(
      "Estimated from a sample",
      steps((one) => one.share_scored < 1),
    ),
    recipes.length > shown.length &&
      `${shown.length} of ${recipes.length} ${hasBands ? "recipes" : "series"} are drawn. ` +
        "Open a model to see its own.",
  ];
}

function chartOf(curves, measure, levels = []) {
  const recipes = recipesOf(curves);
  const shown = recipes.slice(0, MOST_LINES);
  const drawn = shown.flat();
  const [[first]] = drawn;
  const nameOf = (runs) =>
    runs.length > 1 ? `${runs[0][0].recipe} (${runs.length} runs)` : runs[0][0].series;
  const lines = shown.map((runs) => {
    const [[{ dtype, engine }]] = runs;
    const isShared = shown.some((other) => other !== runs && nameOf(other) === nameOf(runs));
    const label = nameOf(runs) + (isShared ? ` (${engine} ${dtype})` : "");
    return { label, ...lineOf(runs, measure) };
  });
  const isShare = ["acc", "answer_share"].includes(measure);
  const chance = { label: "chance", y: first.chance, is_kept: true };
  const flagged = drawn.flat().filter((one) => one.has_regressed && one[measure] !== null);
  return chart(`training-${first.board}-${measure}`, {
    title: boards[first.board].title,
    x_title: "step",
    x_scale: "whole",
    y_title: `${MEASURES[measure][0]}, ${isShare ? "higher" : "lower"} is better`,
    y_scale: measure === "ppl" ? "log" : "linear",
    is_share: isShare,
    format: (value) => written(measure, value),
    lines,
    levels: measure === "acc" && first.chance ? [chance] : levels,
    alarms: flagged.map((one) => [one.step, one[measure]]),
    note: notesOn(recipes, shown, measure).filter(Boolean).join(" "),
  });
}

/** Draws all series, or one result's with the `baselines` that it has. */
export function training(result, baselines = []) {
  const isWanted = (one) => !result || (one.board === result.board && one.series === result.series);
  const steps = results.filter((one) => isStep(one) && isWanted(one));
  const every = [...groupBy(steps, (one) => one.board).values()].map(curvesOf);
  const shown = every.filter((curves) => curves.length).slice(0, MOST_BOARDS);
  if (!shown.length) return null;

  const lead = "Point at a curve to read it, and drag to zoom. A red ring marks a regression.";
  const made = section("training", "Training", lead);
  const options = ["bpb", "ppl"].map((name) => [name, MEASURES[name][0]]);
  const measure = chooser("Show", "training", options, draw);
  function draw() {
    const name = measure.chosen();
    const levels = baselines
      .filter((one) => one[name])
      .map((one) => ({ label: one.baseline, y: one[name] }));
    const charts = shown.map((curves) =>
      isTask(curves[0][0])
        ? OF_TASKS.map((own) => chartOf(curves, own))
        : chartOf(curves, name, levels),
    );
    made.querySelector(".parts").replaceChildren(...charts.flat());
  }
  if (shown.some(([[first]]) => !isTask(first))) {
    made.querySelector(".parts").before(h("div", { class: "fields" }, measure));
  }
  draw();
  return made;
}
