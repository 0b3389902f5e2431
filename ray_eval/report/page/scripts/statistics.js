// Repeats stats/paired.py and stats/answers.py in the browser. The tests compare the two.

import { atMostHeads, tCritical, tTails } from "distributions";

export const ALPHA = 0.05;
const MIN_DOCUMENTS = 8;
const MAX_BLOCKS = 20;
const ODD = 8;
const Z = 1.959964;

const FEW_LEVELS = 10;

export const sum = (rows, of = (value) => value) => rows.reduce((all, row) => all + of(row), 0);
const divide = (a, b) => a / b;
const finite = (value) => (Number.isFinite(value) ? value : null);
const named = (name, { value, low, high }, as = (end) => end) => ({
  [name]: finite(as(value)),
  [`${name}_low`]: finite(as(low)),
  [`${name}_high`]: finite(as(high)),
});

export function groupBy(rows, keyOf) {
  const groups = new Map();
  for (const row of rows) {
    const key = keyOf(row);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(row);
  }
  return groups;
}

function jackknife(statistic, columns, freedom) {
  const totals = columns.map((column) => sum(column));
  const value = statistic(...totals);
  const without = columns[0].map((_, n) => statistic(...columns.map((c, k) => totals[k] - c[n])));
  const mean = sum(without) / without.length;
  const error = Math.sqrt(sum(without, (one) => (one - mean) ** 2) * (1 - 1 / without.length));
  if (!Number.isFinite(value + error)) return { value };
  const margin = tCritical(freedom) * error;
  return { value, error, low: value - margin, high: value + margin, freedom };
}

function pValue({ value, error, freedom }) {
  if (error === undefined) return null;
  return error ? tTails(value / error, freedom) : Number(!value);
}

function freedomOf(sizes) {
  const effective =
    sum(sizes, (n) => n ** 1.5) ** 2 /
    Math.max(
      sum(sizes, (n) => n ** 3),
      1,
    );
  return Math.min(effective, sizes.length - 1);
}

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** Each end allows for one more cluster like the oddest on its side, at a typical length. */
function withRareChanges(mean, sums, sizes) {
  if (mean.error === undefined) return mean;
  const clusters = sizes
    .map((size, n) => ({ size, residual: sums[n] - mean.value * size }))
    .filter(({ size }) => size > 0);
  const noise = ODD * median(clusters.map((c) => Math.abs(c.residual) / Math.sqrt(c.size)));
  const typicalShare = sum(sizes, (size) => size ** 2) / sum(sizes) ** 2;
  const t = tCritical(mean.freedom);
  const [below, above] = [-1, 1].map((side) => {
    const excess = (c) => (side * c.residual - noise * Math.sqrt(c.size)) / c.size;
    const shift = typicalShare * clusters.reduce((most, c) => Math.max(most, excess(c)), 0);
    return Math.hypot(mean.error, shift) + shift / t;
  });
  const error = mean.value > 0 ? below : above;
  return { ...mean, error, low: mean.value - t * below, high: mean.value + t * above };
}

/** Returns reference × (ratio − 1), at the ends of both. */
function changeInPerplexity(rise, level) {
  const levels = [Math.max(level.low, 0), level.high].map(Math.exp);
  const changes = (end) => levels.map((ppl) => Math.expm1(end) * ppl);
  return {
    value: Math.expm1(rise.value) * Math.exp(level.value),
    low: Math.min(...changes(rise.low)),
    high: Math.max(...changes(rise.high)),
  };
}

function clustersOf(spans) {
  const documents = [...groupBy(spans, (span) => span.document).values()];
  if (documents.length >= MIN_DOCUMENTS || spans.some((span) => span.weight > 1)) {
    return ["document", documents];
  }
  const blocks = Math.min(MAX_BLOCKS, spans.length);
  const block = (n) => Math.floor((n * blocks) / spans.length);
  const numbers = groupBy(spans.keys(), block).values();
  return ["block", [...numbers].map((some) => some.map((n) => spans[n]))];
}

export function pairedMeasures(spans, hasSameTokens) {
  const [unit, clusters] = clustersOf(spans);
  const scale = sum(spans, (s) => s.bytes + 1) / sum(spans, (s) => s.weight * (s.bytes + 1));
  const by = (name) => clusters.map((own) => sum(own, (span) => span[name] * span.weight * scale));
  const sums = ["nll", "bytes", "reference_nll", "reference_bytes"].map(by);
  const [nll, bytes, referenceNll, referenceBytes] = sums;
  const scales = bytes.map((size, n) => (referenceBytes[n] ? size / referenceBytes[n] : 1));
  const bpb = withRareChanges(
    jackknife((q, qn, p, pn) => (q / qn - p / pn) / Math.LN2, sums, freedomOf(bytes)),
    nll.map((q, n) => (q - referenceNll[n] * scales[n]) / Math.LN2),
    bytes,
  );
  const found = {
    bytes: sum(spans, (span) => span.bytes),
    cluster_unit: unit,
    clusters: clusters.length,
    bpb: finite(sum(nll) / sum(bytes) / Math.LN2),
    reference_bpb: finite(sum(referenceNll) / sum(referenceBytes) / Math.LN2),
    p_value: pValue(bpb),
    ...named("bpb_delta", bpb),
  };
  if (!hasSameTokens) return found;

  const tokens = by("tokens");
  const freedom = freedomOf(tokens);
  const rises = nll.map((q, n) => q - referenceNll[n]);
  const rise = withRareChanges(jackknife(divide, [rises, tokens], freedom), rises, tokens);
  const level = jackknife(divide, [referenceNll, tokens], freedom);
  return {
    ...found,
    p_value: found.p_value ?? pValue(rise),
    ...named("ppl_ratio", rise, Math.exp),
    ...named("ppl_delta", changeInPerplexity(rise, level)),
  };
}

export function byDomain(spans, hasSameTokens) {
  const domains = [...groupBy(spans, (span) => span.domain)].map(([domain, own]) => ({
    domain,
    ...pairedMeasures(own, hasSameTokens),
    is_flagged: false,
  }));
  // Holm's correction for the number of domains.
  const tested = domains.filter((d) => d.p_value !== null).sort((a, b) => a.p_value - b.p_value);
  for (const [rank, domain] of tested.entries()) {
    if (domain.p_value > ALPHA / (tested.length - rank)) break;
    domain.is_flagged = true;
  }
  return domains;
}

export const isRight = (question) => question.acc > 0.5;
export const isFlipped = (question) => isRight(question) !== question.reference_acc > 0.5;

export function pairedAnswers(questions) {
  const weights = questions.map((question) => question.weight);
  const mean = (values) => sum(values.map((value, n) => value * weights[n])) / sum(weights);
  const moves = (name) => questions.map((one) => one[name] - one[`reference_${name}`]);
  const tested = (values, by = weights) =>
    jackknife(divide, [values.map((value, n) => value * by[n]), by], values.length - 1);
  const withinOne = (end) => Math.min(Math.max(end, -1), 1);

  // Bonett and Price's interval, which has a width even where no answer has flipped.
  const differenceOfShares = (values) => {
    const count = sum(weights) ** 2 / sum(weights, (weight) => weight ** 2);
    const [up, down] = [1, -1].map(
      (way) => (mean(values.map((move) => move === way)) * count + 1) / (count + 2),
    );
    const margin = Z * Math.sqrt((up + down - (up - down) ** 2) / (count + 2));
    return { value: mean(values), low: up - down - margin, high: up - down + margin };
  };

  // A task's own accuracy may give part of a point. With few levels, it gets a move each way too.
  const levelsOf = (name) => [
    ...new Set(questions.flatMap((one) => [one[name], one[`reference_${name}`]])),
  ];
  const isBinary = (name) => levelsOf(name).every(Number.isInteger);
  const ofParts = (name) => {
    const levels = levelsOf(name);
    if (levels.length > FEW_LEVELS) return tested(moves(name));
    const span = Math.max(...levels) - Math.min(...levels) || 1;
    const usual = sum(weights) / weights.length;
    return tested([...moves(name), span, -span], [...weights, usual, usual]);
  };
  const change = (name) =>
    isBinary(name)
      ? differenceOfShares(moves(name))
      : { ...ofParts(name), value: mean(moves(name)) };

  const flipped = questions.filter(isFlipped);
  const gained = sum(flipped, isRight);
  const lost = flipped.length - gained;
  const mcNemar = Math.min(2 * atMostHeads(Math.min(gained, lost), gained + lost), 1);
  const isWeighted = weights.some((weight) => weight !== weights[0]);
  const ofFlips = isWeighted ? Math.max(mcNemar, pValue(tested(moves("acc"))) ?? 0) : mcNemar;
  return {
    ...named("acc_delta", change("acc"), withinOne),
    ...named("acc_norm_delta", change("acc_norm"), withinOne),
    ...named("answer_share_delta", tested(moves("answer_share")), withinOne),
    flipped_to_right: gained,
    flipped_to_wrong: lost,
    acc_p_value: isBinary("acc") ? ofFlips : pValue(ofParts("acc")),
  };
}
