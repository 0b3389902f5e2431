// Writes numbers as the terminal does, and makes the cells that hold them.

import { linkTo } from "link";

const scientific = (value) => value.toExponential(2).replace(/e(.)(\d)$/, "e$10$2");

const decimals = (digits) => (value) => {
  const size = Math.abs(value);
  const fits = !size || (size >= 0.5 * 10 ** -digits && size < 10 ** (7 - digits));
  return fits ? value.toFixed(digits) : scientific(value);
};
const signed = (form) => (value) => (value < 0 ? "" : "+") + form(value);
function percent(share) {
  if (share < 0.99995 || share >= 1) return `${decimals(2)(100 * share)}%`;
  if (share > 0.999999) return "> 99.9999%";
  return `${(100 * share).toFixed(Math.min(Math.ceil(-Math.log10(1 - share)) - 2, 4))}%`;
}
const points = (value) => `${signed(decimals(2))(100 * value)} points`;

export const count = (value) => value.toLocaleString("en");
export const pValue = (p) => (p < 0.001 ? "p < 0.001" : `p = ${p.toPrecision(2)}`);

/** Gives each column's title, and how it is written. */
export const MEASURES = {
  bpb: ["bits/byte", decimals(4)],
  reference_bpb: ["bits/byte", decimals(4)],
  ppl: ["perplexity", decimals(2)],
  word_ppl: ["word perplexity", decimals(2)],
  bytes_per_token: ["bytes/token", decimals(2)],
  acc: ["accuracy", percent],
  acc_norm: ["normalized accuracy", percent],
  answer_share: ["answer share", percent],
  reference_answer_share: ["answer share", percent],
  answer_bpb: ["answer bits/byte", decimals(4)],
  metric: ["value", decimals(4)],
  chance: ["chance", percent],
  ppl_ratio: ["ppl ratio", decimals(4)],
  ppl_delta: ["ppl change", signed(decimals(3))],
  bpb_delta: ["bits/byte change", signed(decimals(5))],
  bits_delta: ["bits added", signed(decimals(1))],
  acc_delta: ["accuracy change", points],
  acc_norm_delta: ["normalized accuracy change", points],
  answer_share_delta: ["answer share change", points],
  documents: ["documents", count],
  questions: ["questions", count],
  tokens: ["tokens", count],
  bytes: ["bytes", count],
  step: ["step", count],
};

export const written = (measure, value) => (value == null ? "–" : MEASURES[measure][1](value));

export function intervalOf(row, measure) {
  const ends = [row[`${measure}_low`], row[`${measure}_high`]];
  return ends[0] == null ? "" : ends.map((end) => written(measure, end)).join(" to ");
}

/** Makes a table's column for a measure, with its interval underneath. */
export const column = (measure, title = MEASURES[measure][0], style = "") => ({
  title,
  value: (row) => row[measure],
  cell: (row) => ({ text: written(measure, row[measure]), note: intervalOf(row, measure), style }),
});

export const textColumn = (title, text, more = () => ({})) => ({
  title,
  style: "name",
  value: text,
  cell: (row) => ({ text: text(row), ...more(row) }),
});

/** Gives a question's text where the page has it, with its id and its answer underneath. */
export const questionColumn = textColumn(
  "question",
  (one) => one.question ?? one.document_id,
  (one) => ({
    note: [one.question && one.document_id, one.answer && `answer: ${one.answer.trim()}`]
      .filter(Boolean)
      .join(" · "),
  }),
);

export const domainOf = (row) => row.domain ?? "(none)";
export const domainColumn = (rows) =>
  rows.some((row) => row.domain !== null) ? [textColumn("domain", domainOf)] : [];
export const marked = (result) => result.model + (result.marks ? ` (${result.marks})` : "");
export const linkToResult = (result) => linkTo({ view: "model", result: result.key });
export const linkToComparison = (a, b) => linkTo({ view: "compare", a: a.key, b: b.key });
