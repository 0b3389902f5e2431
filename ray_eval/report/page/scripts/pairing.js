// Repeats analysis/compare.py in the browser. The tests compare the two.

import { byDomain, groupBy, pairedAnswers, pairedMeasures, sum } from "statistics";
import { isTask, lossesOf } from "store";

const TEXT = ["corpus_fingerprint", "join", "max_windows"];
const CUT = ["protocol", "context", "stride"];
const SUMS = ["tokens", "bytes", "nll", "acc", "acc_norm", "answer_share"];
const MOST_UNSHARED = 1e-3;
const FEWEST_SHARED = 30;

/** Says why two results cannot be compared. */
export class Refusal extends Error {}

const differences = (a, b, names) => names.filter((name) => a[name] !== b[name]);
const isSample = (result) => result.share_scored < 1;

function checkAlike(a, b) {
  const isOneModel = !differences(a, b, ["revision", "quantization"]).length;
  const isUnreached = a.full_context_share === 0 && b.full_context_share === 0;
  const cut = isOneModel ? [] : isUnreached ? CUT.slice(0, 1) : CUT;
  const unlike = differences(a, b, [...TEXT, ...cut]).map((name) =>
    name === TEXT[0] ? "the corpus's contents differ" : `${name} ${a[name]} and ${b[name]}`,
  );
  if (unlike.length) throw new Refusal(`They differ in settings: ${unlike.join("; ")}.`);
  for (const { model, withdrawn } of [a, b]) {
    if (withdrawn) throw new Refusal(`The result of ${model} is withdrawn: ${withdrawn}.`);
  }
}

/** A's sums begin with `reference_`. A missing sum is 0. */
function sideBySide(reference, candidate) {
  const keyOf = (row) => `${row.document} ${row.span}`;
  const byKey = (rows) => new Map(rows.map((row) => [keyOf(row), row]));
  const [ofA, ofB] = [reference, candidate].map(byKey);
  const both = [...new Set([...ofB.keys(), ...ofA.keys()])].map((key) => {
    const sides = [ofA.get(key), ofB.get(key)];
    const row = { ...(sides[1] ?? sides[0]), sides, weight: 1 };
    for (const name of SUMS) {
      row[`reference_${name}`] = sides[0]?.[name] ?? 0;
      row[name] = sides[1]?.[name] ?? 0;
    }
    return row;
  });
  return both.sort((p, q) => p.document - q.document || p.span - q.span);
}

/** Returns the documents that both scored, each with 1 over the probability of that. */
function shared(a, b, documents) {
  const both = documents.filter((one) => one.sides.every(Boolean));
  if (both.length < FEWEST_SHARED) {
    throw new Refusal(`Their samples share only ${both.length} documents. Use one seed for both.`);
  }
  for (const one of both) {
    const [p, q] = one.sides.map((side) => side.weight ?? 1);
    one.weight = a.seed === b.seed ? Math.max(p, q) : p * q;
  }
  return both;
}

/** Returns whether they also cut it into the same tokens. */
function checkSameText(a, b, spans, documents) {
  const isSame = spans.every(
    (s) => s.tokens === s.reference_tokens && s.bytes === s.reference_bytes,
  );
  if (isSame && !differences(a, b, CUT).length) return true;
  const leavesOut = documents.some((one) => one.sides.some((side) => side?.tokens_left_out > 1));
  const unshared = sum(documents, (one) => Math.abs(one.bytes - one.reference_bytes));
  if (leavesOut || unshared > MOST_UNSHARED * a.bytes) {
    throw new Refusal("They did not score the same text, since the protocol left tokens out.");
  }
  return isSame;
}

/** Returns the columns of `ray-eval compare`, or null if the page does not have their losses. */
export async function compare(a, b) {
  checkAlike(a, b);
  const [reference, candidate] = await Promise.all([a, b].map(lossesOf));
  if (!reference || !candidate) return null;

  const every = sideBySide(reference.documents, candidate.documents);
  const documents = isSample(a) || isSample(b) ? shared(a, b, every) : every;
  const byNumber = groupBy(documents, (one) => one.document);
  const spans = sideBySide(reference.spans, candidate.spans).filter((span) =>
    byNumber.has(span.document),
  );
  for (const span of spans) {
    const [{ domain, weight }] = byNumber.get(span.document);
    Object.assign(span, { domain, weight });
  }

  const hasSameTokens = checkSameText(a, b, spans, documents);
  const lossy = [a, b].find((result) => result.is_withheld);
  if (lossy && !hasSameTokens) {
    throw new Refusal(`The tokenizer of ${lossy.model} loses text, and the other's differs.`);
  }
  const kept = (row) => {
    for (const name of lossy ? Object.keys(row) : []) if (name.includes("bpb")) row[name] = null;
    return row;
  };
  const measured = (one) => ({
    ...one,
    bits_delta: (one.nll - one.reference_nll) / Math.LN2,
    bpb: one.bytes ? one.nll / Math.LN2 / one.bytes : null,
    reference_bpb: one.reference_bytes ? one.reference_nll / Math.LN2 / one.reference_bytes : null,
  });
  return {
    ...kept(pairedMeasures(spans, hasSameTokens)),
    ...(isTask(b) && pairedAnswers(documents)),
    hasSameTokens,
    domains: byDomain(spans, hasSameTokens).map(kept),
    documents: documents.map(measured).map(kept),
  };
}
