// Repeats report/seeds.py for two checkpoints. The tests compare the two.

import { tCritical } from "distributions";
import { written } from "figures";
import { sum } from "statistics";
import { isTask, results } from "store";

const isOfTraining = (result) => result.step !== null || result.recipe !== result.run;
const areTwoRuns = (a, b) => a.run !== b.run && a.revision !== b.revision;

export const areSeeds = (a, b) =>
  areTwoRuns(a, b) &&
  a.recipe !== null &&
  a.recipe === b.recipe &&
  (a.step === b.step || a.step === null || b.step === null);

/** Takes their own recipes if either has several runs at their step, and else all that have. */
function seedNoise(a, b, column) {
  if (!areTwoRuns(a, b) || a.step !== b.step) return null;
  const isPeer = (one) => one[column] && one.board === b.board && one.step === b.step;
  const peers = results.filter(isPeer);
  const own = peers.filter((one) => [a.recipe, b.recipe].includes(one.recipe));
  const used = own.length || ![a, b].every(isOfTraining) ? own : peers;
  const variances = [...new Map(used.map((one) => [one.recipe, one[column]])).values()];
  const freedom = sum(variances, ([, freedom]) => freedom);
  const squares = sum(variances, ([variance, freedom]) => variance * freedom);
  return freedom ? tCritical(freedom) * Math.sqrt((2 * squares) / freedom) : null;
}

/** Returns the sentences that follow a verdict on two checkpoints, which went by `measure`. */
export function scopeOf(a, b, measure, value) {
  if (a.revision === b.revision) return [];
  const scope = "It speaks of these two checkpoints, not of how they were trained.";
  const isRatio = measure === "ppl_ratio";
  const noise = seedNoise(a, b, isRatio ? "seed_variance_per_token" : "seed_variance");
  if (noise === null) return [scope];
  const side = Math.abs(isRatio ? Math.log(value) : value) <= noise ? "within" : "beyond";
  const amount = isRatio
    ? `a ratio of ${written(measure, Math.exp(noise))}`
    : written(measure, noise).slice(1) + (isTask(b) ? "" : " bits per byte");
  return [scope, `The difference is ${side} the seed noise, which is up to ${amount}.`];
}
