// Repeats analysis/pairable.py, pairing.py and compare.py in the browser. The tests compare the two.

import { byDomain, groupBy, pairedAnswers, pairedMeasures, sum } from "statistics";
import { OTHER_PARTS, isTask, lossesOf } from "store";

const READING = ["join", "max_windows"];
const CUT = ["protocol", "context", "stride"];
const SUMS = ["tokens", "bytes", "nll", "acc", "acc_norm", "answer_share"];
const OF_TEXT = ["bytes", "bpb", "reference_bpb", "bpb_delta", "bpb_delta_low", "bpb_delta_high"];
const MOST_UNSHARED = 1e-3;
const FEWEST_SAMPLED = 30;
const LEAST_AGREEING = 0.9;

/** Says why two results cannot be compared. */
export class Refusal extends Error {}

const differences = (a, b, names) => names.filter((name) => a[name] !== b[name]);
const isSample = (result) => result.share_scored < 1;

function checkAlike(a, b) {
  const isOneModel = !differences(a, b, ["revision", "quantization"]).length;
  const isUnreached = a.full_context_share === 0 && b.full_context_share === 0;
  const areDefault = a.default_strides.some((stride) => b.default_strides.includes(stride));
  const cut = isOneModel ? [] : isUnreached || areDefault ? CUT.slice(0, 1) : CUT;
  const unlike = differences(a, b, [...READING, ...cut]).map(
    (name) => `${name} ${a[name]} and ${b[name]}`,
  );
  if (unlike.length) throw new Refusal(`They differ in settings: ${unlike.join("; ")}.`);
  for (const { model, withdrawn } of [a, b]) {
    if (withdrawn) throw new Refusal(`The result of ${model} is withdrawn: ${withdrawn}.`);
  }
}

/** Says whether their settings let them be compared. Their documents may still not. */
export function areAlike(a, b) {
  try {
    checkAlike(a, b);
    return true;
  } catch (error) {
    if (error instanceof Refusal) return false;
    throw error;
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

/** Returns a function whose value is equal for the rows of one document. */
function documentKey(a, b, reference, candidate) {
  if (a.corpus_fingerprint === b.corpus_fingerprint) return (one) => one.document;
  if ([reference, candidate].every(([first]) => first.text_hash)) {
    return (one) => `${one.text_hash} ${b.max_windows ? one.tokens_left_out : ""}`;
  }
  const bySize = (one) => JSON.stringify([one.document_id, one.bytes, one.chars, one.words]);
  const ids = new Set(reference.map((one) => one.document_id));
  const sizes = new Set(reference.map(bySize));
  const named = candidate.filter((one) => ids.has(one.document_id));
  const agreeing = named.filter((one) => sizes.has(bySize(one)));
  if (a.reading !== b.reading || agreeing.length < LEAST_AGREEING * named.length) {
    throw new Refusal(
      "They read different text, and an earlier release did not record enough to find the " +
        "documents that they share.",
    );
  }
  return bySize;
}

/** Returns B's number of each document that both scored, by A's. */
function sharedNumbers(a, b, reference, candidate) {
  const keyOf = documentKey(a, b, reference, candidate);
  const copies = groupBy(reference.toReversed(), keyOf);
  const numbers = new Map();
  for (const one of candidate) {
    const partner = copies.get(keyOf(one))?.pop();
    if (partner) numbers.set(partner.document, one.document);
  }
  if (!numbers.size) throw new Refusal("They share no document.");
  const order = [...numbers.keys()];
  if (b.join !== "none" && order.some((number, n) => number < order[n - 1])) {
    throw new Refusal(`Their documents are in different orders, and ${b.protocol} joins them.`);
  }
  if ((isSample(a) || isSample(b)) && numbers.size < FEWEST_SAMPLED) {
    throw new Refusal(`Their samples share only ${numbers.size} documents. Use one seed for both.`);
  }
  return numbers;
}

/** Returns the shared documents and their spans, weighted by 1 over the probability of that. */
function shared(a, b, reference, candidate) {
  const numbers = sharedNumbers(a, b, reference.documents, candidate.documents);
  const kept = new Set(numbers.values());
  const [documents, spans] = ["documents", "spans"].map((table) =>
    sideBySide(
      reference[table]
        .filter((row) => numbers.has(row.document))
        .map((row) => ({ ...row, document: numbers.get(row.document) })),
      candidate[table].filter((row) => kept.has(row.document)),
    ),
  );
  for (const one of documents) {
    const [p, q] = one.sides.map((side) => side.weight ?? 1);
    one.weight = a.seed === b.seed ? Math.max(p, q) : p * q;
  }
  return { documents, spans };
}

/** Returns whether they also cut it into the same tokens. */
function checkSameText(a, b, spans, documents) {
  const isSame = spans.every(
    (s) => s.tokens === s.reference_tokens && s.bytes === s.reference_bytes,
  );
  if (isSame && !differences(a, b, CUT).length) return true;
  const leavesOut = documents.some((one) => one.sides.some((side) => side?.tokens_left_out > 1));
  const unshared = sum(documents, (one) => Math.abs(one.bytes - one.reference_bytes));
  if (leavesOut || unshared > MOST_UNSHARED * sum(documents, (one) => one.reference_bytes)) {
    throw new Refusal("They did not score the same text, since the protocol left tokens out.");
  }
  return isSame;
}

function isAlike(span, part) {
  const [p, q] = span.sides.map((side) => side?.[`${part}_tokens`] ?? 0);
  return p === q && (part !== "end_of_turn" || isAlike(span, "tool_call"));
}

/** Adds to a chat's text each other part that both have alike. */
function asJudged(span) {
  const parts = OTHER_PARTS.filter((part) => isAlike(span, part));
  const added = (side, name) => sum(parts, (part) => span.sides[side]?.[`${part}_${name}`] ?? 0);
  const size = span.tokens + added(1, "tokens");
  return {
    ...span,
    nll: span.nll + added(1, "nll"),
    reference_nll: span.reference_nll + added(0, "nll"),
    tokens: size,
    bytes: size,
    reference_bytes: size,
  };
}

/** Measures the spans overall and by domain. Of chats, only bits per byte are the text's alone. */
function measuresOf(spans, hasSameTokens, isOnAllParts) {
  const measure = (rows) => [pairedMeasures(rows, hasSameTokens), ...byDomain(rows, hasSameTokens)];
  const ofText = measure(spans);
  if (!isOnAllParts) return ofText;
  return measure(spans.map(asJudged)).map((row, n) => ({
    ...row,
    ...Object.fromEntries(OF_TEXT.map((name) => [name, ofText[n][name]])),
  }));
}

/** Returns the columns of `ray-eval compare`, or null if the page does not have their losses. */
export async function compare(a, b) {
  checkAlike(a, b);
  const [reference, candidate] = await Promise.all([a, b].map(lossesOf));
  if (!reference || !candidate) return null;

  const { documents, spans } = shared(a, b, reference, candidate);
  const byNumber = groupBy(documents, (one) => one.document);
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
  const isOnAllParts = Boolean(hasSameTokens && a.emitted_tokens && b.emitted_tokens);
  const [overall, ...domains] = measuresOf(spans, hasSameTokens, isOnAllParts).map(kept);
  const isWhole = (span) => isAlike(span, "end_of_turn");
  return {
    ...overall,
    ...(isTask(b) && pairedAnswers(documents)),
    hasSameTokens,
    isOnAllParts,
    lacksParts: isOnAllParts ? !spans.every(isWhole) : a.emitted_tokens || b.emitted_tokens,
    domains,
    documents: documents.map(measured).map(kept),
  };
}
