// Repeats report/seeds.py for two checkpoints. The tests compare the two.

import { tCritical } from "distributions";
import { written } from "figures";
import { sum } from "statistics";
import { isTask, results } from "store";

export const runOf = (result) => result.series ?? result.model;

const areTwoRuns = (a, b) => runOf(a) !== runOf(b) && a.revision !== b.revision;
export const areSeeds = (a, b) => areTwoRuns(a, b) && a.recipe !== null && a.recipe === b.recipe;

/** Takes their own recipes if either has several runs at their step, and else all that have. */
function seedNoise(a, b) {
  if (!areTwoRuns(a, b) || a.step !== b.step) return null;
  const peers = results.filter(
    (one) => one.seed_variance && one.board === b.board && one.step === b.step,
  );
  const own = peers.filter((one) => [a.recipe, b.recipe].includes(one.recipe));
  const byRecipe = new Map((own.length ? own : peers).map((one) => [one.recipe, one]));
  const variances = [...byRecipe.values()].map((one) => one.seed_variance);
  const freedom = sum(variances, ([, freedom]) => freedom);
  const squares = sum(variances, ([variance, freedom]) => variance * freedom);
  return freedom ? tCritical(freedom) * Math.sqrt((2 * squares) / freedom) : null;
}

/** Returns the sentences that follow the verdict on two checkpoints. */
export function scopeOf(a, b, found) {
  if (a.revision === b.revision) return [];
  const scope = "It speaks of these two checkpoints, not of their recipes.";
  const measure = isTask(b) ? "acc_delta" : "bpb_delta";
  const noise = seedNoise(a, b);
  if (noise === null || found[measure] == null) return [scope];
  const side = Math.abs(found[measure]) <= noise ? "within" : "beyond";
  const amount = written(measure, noise).slice(1) + (isTask(b) ? "" : " bits per byte");
  return [scope, `The difference is ${side} the seed noise, which is up to ${amount}.`];
}
