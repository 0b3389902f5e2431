// Draws training curves: a chart for each text, with a line for each series or recipe.

import { chart } from "charts";
import { chooser, h, section } from "elements";
import { MEASURES, domainOf, written } from "figures";
import { restorePlace } from "place";
import { groupBy, sum } from "statistics";
import { boards, failures, isTask, results, tablesOf } from "store";

const MOST_LINES = 8;
const MOST_BOARDS = 12;
const MOST_DOMAINS = 4; // that get a chart unasked, on each board
const MOST_NAMED = 3;
const SETTINGS = ["cut", "dtype", "engine", "options", "tokenizer_fingerprint"];
// The first two move long before accuracy does.
const OF_TASKS = ["answer_bpb", "answer_share", "acc"];
// What a regression must have moved for a ring on each measure's chart.
const MOVED = { bpb: "ppl_ratio", ppl: "ppl_ratio", answer_bpb: "ppl_ratio", acc: "acc_delta" };

const isStep = (result) => result.board && result.series && result.step !== null;

function failuresOf([first]) {
  const isHere = (one) =>
    one.corpus === null ||
    (one.corpus === first.corpus &&
      one.protocol === first.protocol &&
      (one.context === first.context || isTask(first)));
  return failures.filter(
    (one) => one.series === first.series && !first.is_earlier_text && isHere(one),
  );
}

/** A line joins only results that were scored alike. Those that need action come first. */
function curvesOf(steps) {
  const alike = (one) => ["series", ...SETTINGS].map((name) => one[name]).join("\n");
  const curves = [...groupBy(steps, alike).values()].filter(
    (curve) => curve.length + failuresOf(curve).length > 1,
  );
  const needsAction = (curve) =>
    failuresOf(curve).length > 0 || curve.some((one) => one.regressions.length);
  curves.sort((a, b) => needsAction(b) - needsAction(a));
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

/** A failed step has no value, so its cross is level with the nearest step that has one. */
function crossesOf(runs, measure) {
  return runs.flatMap((curve) => {
    const known = curve.filter((one) => one[measure] !== null);
    return failuresOf(curve).flatMap(({ step }) => {
      const near = known.findLast((one) => one.step <= step) ?? known[0];
      return near ? [{ x: step, y: near[measure], from: near.step }] : [];
    });
  });
}

function listed(texts) {
  const more = texts.length > MOST_NAMED ? [`${texts.length - MOST_NAMED} more`] : [];
  return [...texts.slice(0, MOST_NAMED), ...more].join(", ");
}

const domainsIn = (regressions) => [...new Set(regressions.map((one) => one.domain))];
const regressionsOf = (step, measure) =>
  step.regressions.filter((one) => one.moved === MOVED[measure]);

/** Tells of what has no ring here: failures, and regressions that lie only in some domains. */
function alarmNotes(drawn, measure, domain) {
  const failed = [...new Set(drawn.flatMap(failuresOf).map((one) => one.model))];
  const partial = drawn.flat().flatMap((one) => {
    const domains = domainsIn(regressionsOf(one, measure));
    return domains.length && !domains.includes(null) ? [`${one.model} (${listed(domains)})`] : [];
  });
  return [
    failed.length > 0 && `Failed, and marked with a cross: ${listed(failed)}.`,
    !domain && partial.length > 0 && `Regressed in part of the text: ${listed(partial)}.`,
  ];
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

function chartOf(recipes, measure, domain, levels) {
  const shown = recipes.slice(0, MOST_LINES);
  const drawn = shown.flat();
  const [[first]] = drawn;
  const nameOf = (runs) =>
    runs.length > 1 ? `${runs[0][0].recipe} (${runs.length} runs)` : runs[0][0].series;
  const lines = shown.map((runs) => {
    const [[{ dtype, engine }]] = runs;
    const isShared = shown.some((other) => other !== runs && nameOf(other) === nameOf(runs));
    const label = nameOf(runs) + (isShared ? ` (${engine} ${dtype})` : "");
    const colour = Math.min(...runs.map(([one]) => one.colour));
    return { label, colour, crosses: crossesOf(runs, measure), ...lineOf(runs, measure) };
  });
  const isShare = ["acc", "answer_share"].includes(measure);
  const chance = { label: "chance", y: first.chance, is_kept: true };
  const flagged = drawn
    .flat()
    .filter((one) => one[measure] !== null)
    .filter((one) => regressionsOf(one, measure).some((own) => own.domain === domain));
  const notes = [...alarmNotes(drawn, measure, domain), ...notesOn(recipes, shown, measure)];
  const id = `training-${first.board}-${measure}${domain ? `-${domainsOf(recipes).indexOf(domain)}` : ""}`;
  const made = chart(id, {
    title: (domain ? `${domain} · ` : "") + boards[first.board].title,
    x_title: "step",
    x_scale: "whole",
    y_title: `${MEASURES[measure][0]}, ${isShare ? "higher" : "lower"} is better`,
    y_scale: measure === "ppl" ? "log" : "linear",
    is_share: isShare,
    format: (value) => written(measure, value),
    lines,
    levels: measure === "acc" && first.chance ? [chance] : levels,
    alarms: flagged.map((one) => [one.step, one[measure]]),
    note: notes.filter(Boolean).join(" "),
  });
  made.classList.toggle("has-rings", flagged.length > 0);
  return made;
}

/** Gives the steps that are drawn their scores in one domain. */
function inDomain(recipes, domain) {
  async function stepOf(result) {
    const own = (await tablesOf(result))?.domains.find((row) => domainOf(row) === domain);
    const scores = ["bpb", "ppl", ...OF_TASKS]
      .flatMap((name) => [name, `${name}_low`, `${name}_high`])
      .map((name) => [name, own?.[name] ?? null]);
    return { ...result, ...Object.fromEntries(scores), chance: own?.chance };
  }
  const curveOf = (curve) => Promise.all(curve.map(stepOf));
  return Promise.all(
    recipes.map((runs, n) => (n < MOST_LINES ? Promise.all(runs.map(curveOf)) : runs)),
  );
}

const domainsOf = (recipes) => boards[recipes[0][0][0].board].domains;

/** Returns the domains that the overall curve may hide or leave unexplained, the latest first. */
function domainsToShow(recipes, measure) {
  const steps = recipes.slice(0, MOST_LINES).flat(2);
  const domains = steps
    .sort((a, b) => b.step - a.step)
    .map((one) => domainsIn(regressionsOf(one, measure)))
    .flatMap((own) => (own.includes(null) && own.length > 2 ? [] : own));
  const own = domainsOf(recipes);
  return own.length > 1 ? [...new Set(domains)].filter((one) => own.includes(one)) : [];
}

/** Lists a board's charts: those of one domain, or of all the text and then of what regressed. */
function chartsWanted(recipes, ofText, domain) {
  const measures = isTask(recipes[0][0][0]) ? OF_TASKS : [ofText];
  const each = (own) => measures.map((measure) => ({ recipes, measure, domain: own }));
  if (domain) return domainsOf(recipes).includes(domain) ? each(domain) : [];
  const regressed = measures.flatMap((measure) =>
    domainsToShow(recipes, measure).map((own) => ({ recipes, measure, domain: own })),
  );
  return [...each(null), ...regressed.slice(0, MOST_DOMAINS)];
}

/** Offers the domains that regressed first. */
function domainOptions(shown) {
  const regressed = domainsIn(shown.flat(3).flatMap((one) => one.regressions));
  const names = [
    ...new Set(
      shown
        .map(domainsOf)
        .filter((own) => own.length > 1)
        .flat(),
    ),
  ].sort();
  return [
    ...names.filter((one) => regressed.includes(one)).map((one) => [one, `${one} (regressed)`]),
    ...names.filter((one) => !regressed.includes(one)).map((one) => [one, one]),
  ];
}

/** Returns the section, and a promise that its charts are in it. */
function sectionOf(isWanted, baselines) {
  const steps = results.filter((one) => isStep(one) && isWanted(one));
  const every = [...groupBy(steps, (one) => one.board).values()].map(curvesOf);
  const hasRegressed = (curves) =>
    curves.flat().some((one) => one.regressions.length && !one.is_earlier_text);
  every.sort((a, b) => hasRegressed(b) - hasRegressed(a));
  const shown = every
    .filter((curves) => curves.length)
    .slice(0, MOST_BOARDS)
    .map(recipesOf);
  if (!shown.length) return [null];

  const lead = "Point at a curve to read it, and drag to zoom. A red ring marks a regression.";
  const made = section("training", "Training", lead);
  const measures = ["bpb", "ppl"].map((name) => [name, MEASURES[name][0]]);
  const measure = chooser("Show", "training", measures, draw);
  const domains = domainOptions(shown);
  const domain = chooser("Domain", "domain", [["", "All"], ...domains], draw);
  let drawings = 0;
  async function draw() {
    const name = measure.chosen();
    const own = ++drawings;
    const wanted = shown.flatMap((recipes) => chartsWanted(recipes, name, domain.chosen()));
    made.ariaBusy = true;
    for (const one of wanted) if (one.domain) one.recipes = await inDomain(one.recipes, one.domain);
    if (own !== drawings) return; // the reader has chosen again meanwhile
    const levels = baselines
      .filter((one) => one[name])
      .map((one) => ({ label: one.baseline, y: one[name] }));
    const charts = wanted.map((one) =>
      chartOf(
        one.recipes,
        one.measure,
        one.domain,
        one.domain || one.measure !== name ? [] : levels,
      ),
    );
    made.querySelector(".parts").replaceChildren(...charts);
    made.ariaBusy = false;
  }
  const fields = [
    shown.some(([[[first]]]) => !isTask(first)) && measure,
    domains.length > 0 && domain,
  ];
  if (fields.some(Boolean))
    made.querySelector(".parts").before(h("div", { class: "fields" }, fields));
  return [made, draw()];
}

/** Draws the wanted results' curves, with the `baselines` that they have. */
export async function trainingOf(isWanted, baselines = []) {
  const [made, drawn] = sectionOf(isWanted, baselines);
  await drawn;
  return made;
}

/** Draws all series. With a domain's chart they come after the view, and may hold the place. */
export function training() {
  const [made, drawn] = sectionOf(() => true, []);
  const restore = () => setTimeout(() => made.isConnected && restorePlace());
  if (made?.ariaBusy === "true") drawn.then(() => requestAnimationFrame(restore));
  return made;
}
