// Shows one result: its scores, its curve, its domains, its worst documents and its record.

import { h, note, section } from "elements";
import {
  MEASURES,
  column,
  domainColumn,
  domainOf,
  intervalOf,
  linkToComparison,
  marked,
  questionColumn,
  textColumn,
  written,
} from "figures";
import { recall, remember } from "link";
import { RECORD, commandOf, failures, isTask, lossesOf, resultOf, results, tablesOf } from "store";
import { table } from "tables";
import { trainingOf } from "training";

const OF_TEXT = ["bpb", "ppl", "bytes_per_token", "word_ppl", "tokens", "documents"];
const OF_TASK = ["acc", "acc_norm", "answer_share", "answer_bpb", "chance", "questions"];

function scores(result) {
  const known = (isTask(result) ? OF_TASK : OF_TEXT).filter(
    (name, n) => n < 2 || result[name] !== null,
  );
  const tiles = known.map((name) =>
    h(
      "li",
      {},
      MEASURES[name][0],
      h("b", {}, written(name, result[name])),
      h("small", {}, intervalOf(result, name)),
    ),
  );
  return h("ul", { class: "scores wide" }, tiles);
}

function links(result) {
  const rivals = results.filter((one) => one.board && one.board === result.board);
  const steps = rivals.filter((one) => one.series === result.series && one.step < result.step);
  const before = result.step === null ? undefined : steps.sort((a, b) => a.step - b.step).at(-1);
  const others = [
    ["the best", rivals[0]],
    ["the step before", before],
  ];
  const buttons = others
    .filter(([, other]) => other && other !== result)
    .map(([words, other]) =>
      h("a", { class: "button", href: linkToComparison(other, result) }, `Compare with ${words}`),
    );
  return buttons.length > 0 && h("p", { class: "fields wide" }, buttons);
}

function domains(result, rows) {
  const measures = isTask(result)
    ? ["questions", ...OF_TASK.slice(0, 4)]
    : ["documents", "tokens", "bpb", "ppl"];
  const columns = [textColumn("domain", domainOf), ...measures.map((name) => column(name))];
  return rows.length > 1 && table("own-domains", "Domains", columns, rows);
}

function metrics(rows) {
  const figure = (title, name) => ({
    title,
    value: (row) => row[name],
    cell: (row) => ({ text: written("metric", row[name]) }),
  });
  const direction = (row) => ({ note: row.higher_is_better ? "" : "lower is better" });
  const columns = [
    textColumn("metric", (row) => row.metric, direction),
    figure("value", "value"),
    figure("95% low", "low"),
    figure("95% high", "high"),
  ];
  return table("own-metrics", "lm-eval's metrics", columns, rows);
}

function worstDocuments(result, documents) {
  const bpb = (one) => (one.bytes && !result.is_withheld ? one.nll / Math.LN2 / one.bytes : null);
  const rows = documents.map((one) => ({
    ...one,
    bpb: bpb(one),
    ppl: Math.exp(one.nll / one.tokens),
  }));
  rows.sort((a, b) =>
    isTask(result) ? a.answer_share - b.answer_share : b.bpb - a.bpb || b.ppl - a.ppl,
  );
  const [kind, measures] = isTask(result)
    ? ["question", ["answer_share"]]
    : ["document", ["tokens", "bpb", "ppl"]];
  const columns = [
    isTask(result) ? questionColumn : textColumn(kind, (one) => one.document_id),
    ...domainColumn(documents),
    ...measures.map((name) => column(name)),
  ];
  return table("own-documents", `Its ${kind}s, the worst first`, columns, rows, { shown: 10 });
}

function record(result) {
  const known = RECORD.filter((name) => result[name] !== null && result[name] !== "{}");
  const fields = known.map((name) => [h("dt", {}, name), h("dd", {}, `${result[name]}`)]);
  return h("div", { class: "card wide" }, h("dl", {}, fields));
}

/** Shows a model that has no result, with the curves of its run. */
async function failureView(failure) {
  const own = failures.filter((one) => one.model === failure.model);
  const reasons = own.map(({ corpus, reason }) =>
    h("p", { class: "warning wide" }, `It failed${corpus ? ` on ${corpus}` : ""}: ${reason ?? ""}`),
  );
  const lead = "The next run of its job tries it again.";
  const curves = await trainingOf((one) => one.series === failure.series);
  return [section("model", failure.model, lead, reasons), curves];
}

/** A link to a domain leads to its ring, or to its row where there is no curve. */
function placeOfDomain(curves) {
  const ringed = curves?.querySelector(".has-rings");
  if (ringed?.previousElementSibling) return ringed.id;
  return curves ? curves.id : "own-domains";
}

export async function modelView() {
  const failure = failures.find((one) => one.key === recall("result"));
  if (failure) return failureView(failure);
  const result = resultOf(recall("result"));
  if (!result)
    return [section("model", "Not in this report", "The link names a result that it lacks.")];
  const [tables, losses] = await Promise.all([tablesOf(result), lossesOf(result)]);
  const facts = [
    result.corpus,
    result.cut,
    result.rank && `rank ${result.rank}${result.is_tied ? " (tied)" : ""}`,
    result.series && `series ${result.series}`,
    ![null, result.series, result.model].includes(result.recipe) && `recipe ${result.recipe}`,
    ...result.tags,
  ];
  const command = h("code", {}, commandOf("show", result.evaluation_id));
  const isOfRun = (one) => one.board === result.board && one.series === result.series;
  const curves = await trainingOf(isOfRun, tables?.baselines);
  if (recall("domain") && !recall("at")) remember("at", placeOfDomain(curves));
  return [
    section(
      "model",
      marked(result),
      facts.filter(Boolean).join(" · "),
      result.doubts.map((doubt) => h("p", { class: "warning wide" }, `Warning: ${doubt}`)),
      scores(result),
      tables?.metrics && metrics(tables.metrics),
      links(result),
    ),
    curves,
    section(
      "breakdown",
      "Where the loss is",
      "",
      tables && domains(result, tables.domains),
      losses && worstDocuments(result, losses.documents),
      !(tables && losses) && note("The page had no room for all of this. ", command, " has more."),
    ),
    section("record", "Record", "What it takes to repeat this result.", record(result)),
  ];
}
