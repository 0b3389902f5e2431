// Shows two results side by side, with the numbers of `ray-eval compare`.

import { chooser, h, note, section } from "elements";
import {
  MEASURES,
  column,
  count,
  domainColumn,
  domainOf,
  intervalOf,
  linkToResult,
  marked,
  pValue,
  textColumn,
  written,
} from "figures";
import { recall, remember } from "link";
import { Refusal, compare } from "pairing";
import { controlPassage } from "passages";
import { areSeeds, scopeOf } from "seeds";
import { ALPHA, groupBy, isFlipped, isRight } from "statistics";
import { boards, isTask, resultOf, results } from "store";
import { table } from "tables";

const OVERALL = [
  "acc_delta",
  "acc_norm_delta",
  "answer_share_delta",
  "ppl_ratio",
  "ppl_delta",
  "bpb_delta",
];

function finding(a, b, found) {
  const measures = found.isOnAllParts ? ["ppl_ratio"] : ["acc_delta", "bpb_delta", "ppl_ratio"];
  const measure = measures.find((name) => found[name] != null);
  if (!measure) return "The difference is too large to give as a number.";
  const p = isTask(b) ? found.acc_p_value : found.p_value;
  const gain = {
    acc_delta: found.acc_delta,
    bpb_delta: -found.bpb_delta,
    ppl_ratio: 1 - found.ppl_ratio,
  };
  const isSure = p !== null && p < ALPHA;
  const relation = isSure
    ? `is ${gain[measure] > 0 ? "better" : "worse"} than`
    : "cannot be told from";
  const ends = intervalOf(found, measure);
  const change = `${MEASURES[measure][0]} is ${written(measure, found[measure])}`;
  const sureness =
    p === null
      ? "There is too little text for an interval."
      : `That is ${isSure ? "beyond" : "within"} chance.`;
  const paired = ends && ` (95% paired interval ${ends})`;
  if (areSeeds(a, b)) {
    const opening = `${marked(b)} and ${marked(a)} are from two runs of one recipe`;
    return `${opening}: the ${change}${paired}. Neither seed is better than the other.`;
  }
  const by = isTask(b) ? " by accuracy" : "";
  const verdict = `${marked(b)} ${relation} ${marked(a)}${by}: the ${change}${paired}.`;
  return [verdict, sureness, ...scopeOf(a, b, measure, found[measure])].join(" ");
}

function warningsOn(a, b, found) {
  const [byPpl, byBpb] = ["ppl", "bpb"].map((name) => (a[name] < b[name] ? a : b));
  const areKnown =
    [a.ppl, b.ppl, a.bpb, b.bpb].every(Boolean) && a.ppl !== b.ppl && a.bpb !== b.bpb;
  const hasSameTokens = found?.hasSameTokens ?? a.tokenizer_fingerprint === b.tokenizer_fingerprint;
  const [ofA, ofB] = [a, b].map((result) => JSON.parse(result.versions) ?? {});
  const unlike = Object.keys(ofA).filter((name) => ofB[name] && ofB[name] !== ofA[name]);
  const shared = found?.documents.length ?? Infinity;
  return [
    a.corpus_fingerprint !== b.corpus_fingerprint &&
      shared < Math.max(a.documents, b.documents) &&
      `They are compared on the ${count(shared)} documents that they share. ${a.model} scored ` +
        `${count(a.documents)}, and ${b.model} ${count(b.documents)}.`,
    a.context !== b.context &&
      a.model !== b.model &&
      `${a.model} had a context of ${count(a.context)} tokens, and ${b.model} of ` +
        `${count(b.context)}.`,
    !hasSameTokens && "They scored different tokens, so their perplexities are in different units.",
    !hasSameTokens &&
      areKnown &&
      byPpl !== byBpb &&
      `Perplexity and bits per byte disagree: ${byPpl.model} has the lower perplexity only because ` +
        `its tokens are shorter. Go by bits per byte, where ${byBpb.model} is lower.`,
    found?.lacksParts &&
      "Tool calls and ends of turn are compared only where both scored them alike.",
    [a, b].some((one) => one.share_scored < 1) &&
      "A sample's differences are estimated from the documents that both models scored.",
    unlike.length > 0 && `They were scored with different versions of ${unlike.join(", ")}.`,
    ...[a, b].flatMap((one) => one.doubts.map((doubt) => `${one.model}: ${doubt}`)),
  ].filter(Boolean);
}

function sides(a, b) {
  const measures = isTask(b)
    ? ["acc", "acc_norm", "answer_share", "answer_bpb"]
    : ["bpb", "ppl", "bytes_per_token"];
  const model = textColumn("model", marked, (one) => ({ href: linkToResult(one), note: one.cut }));
  // Without their own intervals, whose overlap says nothing about the difference.
  const plain = (name) => ({
    ...column(name),
    cell: (one) => ({ text: written(name, one[name]) }),
  });
  return table("sides", "Scores", [model, ...measures.map(plain)], [a, b], { isHalf: !isTask(b) });
}

function overall(found) {
  const rows = OVERALL.filter((name) => found[name] != null);
  const end = (title, suffix, style) => ({
    title,
    value: (name) => found[name + suffix],
    cell: (name) => ({ text: written(name, found[name + suffix]), style }),
  });
  const columns = [
    textColumn("measure", (name) => MEASURES[name][0]),
    end("estimate", "", "strong"),
    end("95% low", "_low"),
    end("95% high", "_high"),
  ];
  const unit = found.cluster_unit === "document" ? "documents" : "blocks of this text alone";
  const isOfTask = "acc_delta" in found;
  const [tested, p] = isOfTask ? ["accuracy", found.acc_p_value] : ["the loss", found.p_value];
  const note = [
    `Paired over ${count(found.clusters)} ${unit}.`,
    p === null ? "" : `For ${tested}, ${pValue(p)}.`,
    found.isOnAllParts ? "Perplexity is over all that the assistant emits." : "",
    `Lower is better for perplexity and bits per byte${isOfTask ? " of the right answers" : ""}.`,
  ].join(" ");
  return table("overall", "B against A", columns, rows, { note, isHalf: true });
}

function domains({ domains: rows, hasSameTokens, isOnAllParts }, title, [lower, higher]) {
  const ends = (row) =>
    ["_low", "", "_high"].map((end) => row[`bpb_delta${end}`] ?? row.bpb_delta ?? 0);
  const all = rows.flatMap(ends);
  const [least, most] = [Math.min, Math.max].map((pick) => all.reduce((p, q) => pick(p, q), 0));
  const share = (value) => (value - least) / (most - least || 1);
  const rise = (row) => (isOnAllParts ? null : row.bpb_delta) ?? row.ppl_ratio - 1;
  const verdict = (row) => (!row.is_flagged ? "" : rise(row) < 0 ? lower : higher);
  const bar = (row) => {
    const [low, at, high] = ends(row).map(share);
    return {
      bar: row.bpb_delta !== null && { low, at, high, zero: share(0) },
      style: verdict(row),
    };
  };
  const columns = [
    textColumn("domain", domainOf),
    textColumn(
      "B is",
      (row) => verdict(row) || "not told apart",
      (row) => ({ style: verdict(row) || "faint" }),
    ),
    column("bytes"),
    hasSameTokens && column("ppl_ratio"),
    column("bpb_delta", undefined, "strong"),
    { title: "", style: "bar", cell: bar },
  ];
  const ordered = rows.toSorted((p, q) => q.is_flagged - p.is_flagged || q.bytes - p.bytes);
  const note = `What is ${lower} or ${higher} is so after correcting for the number of domains.`;
  return rows.length > 1 && table("by-domain", title, columns.filter(Boolean), ordered, { note });
}

function moved({ documents }) {
  const rows = documents.filter((one) => one.bits_delta);
  rows.sort((p, q) => Math.abs(q.bits_delta) - Math.abs(p.bits_delta));
  const columns = [
    textColumn("document", (one) => one.document_id),
    ...domainColumn(documents),
    column("bytes"),
    column("reference_bpb", "bits/byte of A"),
    column("bpb", "bits/byte of B"),
    column("bits_delta", undefined, "strong"),
  ];
  return (
    rows.length > 0 && table("moved", "Documents that moved most", columns, rows, { shown: 10 })
  );
}

function flipped({ documents, flipped_to_right: gained, flipped_to_wrong: lost }) {
  const rows = documents.filter(isFlipped);
  const move = (one) => Math.abs(one.answer_share - one.reference_answer_share);
  const columns = [
    textColumn(
      "question",
      (one) => one.document_id,
      (one) => ({ note: one.answer }),
    ),
    ...domainColumn(documents),
    textColumn(
      "B is",
      (one) => (isRight(one) ? "right" : "wrong"),
      (one) => ({ style: isRight(one) ? "better" : "worse" }),
    ),
    column("reference_answer_share", "answer share of A"),
    column("answer_share", "answer share of B"),
  ];
  const title = `${count(gained)} answers became right, and ${count(lost)} wrong`;
  return (
    rows.length > 0 &&
    table(
      "flipped",
      title,
      columns,
      rows.sort((p, q) => move(q) - move(p)),
      { shown: 10 },
    )
  );
}

function gains(a, b, command) {
  const ids = [a, b].map((one) => one.evaluation_id).sort();
  const kept = document.getElementById(`gains-${ids.join("-")}`)?.content.cloneNode(true);
  kept?.querySelectorAll(".passage").forEach(controlPassage);
  if (kept || a.evaluation_id === b.evaluation_id || isTask(b)) return kept;
  return a.has_tokens && b.has_tokens
    ? note(command.cloneNode(true), " shows where in a document each model gains.")
    : note("Score both with --keep-tokens to see where in a document each model gains.");
}

async function partsOf(a, b) {
  const command = h("code", {}, `ray-eval compare ${a.evaluation_id} ${b.evaluation_id}`);
  const headline = (...text) => h("p", { class: "finding wide", role: "status" }, text);
  let found;
  try {
    found = await compare(a, b);
  } catch (error) {
    if (error instanceof Refusal) return [headline(error.message)];
    throw error;
  }
  const warnings = warningsOn(a, b, found).map((text) => h("p", { class: "warning wide" }, text));
  if (!found) {
    const told =
      "The page had no room for these two results' documents. For the paired comparison, run ";
    return [headline(told, command), warnings, sides(a, b)];
  }
  return [
    headline(finding(a, b, found)),
    warnings,
    sides(a, b),
    overall(found),
    domains(
      found,
      isTask(b) ? "The loss on the right answers, by domain" : "By domain",
      areSeeds(a, b) ? ["lower", "higher"] : ["better", "worse"],
    ),
    isTask(b) ? flipped(found) : moved(found),
    gains(a, b, command),
    note("The same in the terminal: ", command),
  ];
}

export async function comparisonView() {
  const made = section(
    "comparison",
    "Compare",
    "Any two results on one corpus, paired on the documents that they share.",
  );
  const byText = groupBy(results, (one) => one.corpus);
  const [askedA, askedB] = ["a", "b"].map((side) => recall(side) && resultOf(recall(side)));
  if (askedA === undefined || askedB === undefined) {
    return [section("comparison", "Not in this report", "The link names a result that it lacks.")];
  }

  const texts = [...byText].map(([name, own]) => [name, `${name} · ${count(own.length)} results`]);
  const text = chooser("Corpus", "text", [], () => offer());
  const [sideA, sideB] = [
    ["A, the reference", "a"],
    ["B", "b"],
  ].map(([label, name]) => chooser(label, name, [], draw));

  /** Starts with the best against the next. */
  function offer(a, b) {
    const own = byText.get(text.chosen());
    const hasCuts = new Set(own.map((one) => `${one.cut} ${one.dtype} ${one.engine}`)).size > 1;
    const label = (one) =>
      marked(one) + (hasCuts ? ` · ${one.cut} · ${one.engine} ${one.dtype}` : "");
    const options = [...new Set([...own, a, b])]
      .filter(Boolean)
      .map((one) => [one.key, label(one)]);
    sideA.offer(options, (a ?? resultOf(boards[own[0].board]?.runner_up) ?? own[1] ?? own[0]).key);
    sideB.offer(options, (b ?? own[0]).key);
    return draw();
  }
  async function draw() {
    const chosen = () => [sideA, sideB].map((side) => resultOf(side.chosen()));
    const [a, b] = chosen();
    remember("a", a.key);
    remember("b", b.key);
    const parts = await partsOf(a, b);
    const [nowA, nowB] = chosen(); // the reader may have moved on meanwhile
    if (nowA === a && nowB === b) {
      made.querySelector(".parts").replaceChildren(...parts.flat().filter(Boolean));
    }
  }
  const onclick = () => offer(resultOf(sideB.chosen()), resultOf(sideA.chosen()));
  const swap = h("button", { class: "button", onclick }, "Swap");
  made.querySelector(".parts").before(h("div", { class: "fields" }, text, sideA, sideB, swap));
  text.offer(texts, (askedA ?? askedB)?.corpus);
  await offer(askedA, askedB);
  return [made];
}
