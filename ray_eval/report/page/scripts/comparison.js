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
  questionColumn,
  textColumn,
  written,
} from "figures";
import { recall, remember } from "link";
import { Refusal, areAlike, compare } from "pairing";
import { controlPassage } from "passages";
import { areSeeds, scopeOf } from "seeds";
import { ALPHA, groupBy, isFlipped, isRight } from "statistics";
import { boards, commandOf, isTask, resultOf, results } from "store";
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
      a.full_context_share + b.full_context_share > 0 &&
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
  const model = textColumn("model", marked, (one) => ({
    href: linkToResult(one),
    note: `${one === a ? "A" : "B"} · ${one.cut}`,
  }));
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
  return table("overall", "B against A", columns, rows, { note, isHalf: !isOfTask });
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
    questionColumn,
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

/** The page has each pair once, in the order of their ids. Here A is always cool, and B warm. */
function gains(a, b) {
  const ids = [a, b].map((one) => one.evaluation_id).sort();
  const kept = document.getElementById(`gains-${ids.join("-")}`)?.content.cloneNode(true);
  for (const passage of kept?.querySelectorAll(".passage") ?? []) {
    const ends = passage.querySelectorAll(".scale span");
    const labels = [...ends].map((end) => end.textContent);
    if (ids[0] !== a.evaluation_id) {
      labels.reverse();
      for (const piece of passage.querySelectorAll(".heat")) piece.classList.toggle("cool");
    }
    for (const [n, end] of ends.entries()) end.textContent = `${labels[n]} (${"AB"[n]})`;
    controlPassage(passage);
  }
  return kept;
}

const howToGetPassages = (a, b, command) =>
  a.has_tokens && b.has_tokens
    ? note(command.cloneNode(true), " shows the passages in which each model gains.")
    : note(
        "To see what each word costs the two, score both again with ",
        h("code", {}, "--keep-tokens"),
        ".",
      );

async function partsOf(a, b) {
  const command = h("code", {}, commandOf("compare", a.evaluation_id, b.evaluation_id));
  const headline = (...text) => h("p", { class: "finding wide", role: "status" }, text);
  if (a === b) {
    const hasOthers = results.some((one) => one !== a && one.corpus === a.corpus);
    const hint = hasOthers ? "Choose another for one of them." : `${a.corpus} has no other result.`;
    return [headline(`A and B are both ${marked(a)}. ${hint}`)];
  }
  if (a.evaluation_id === b.evaluation_id) {
    const told = `${marked(a)} and ${marked(b)} are two names for one result, so nothing differs.`;
    return [headline(told), sides(a, b)];
  }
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
  const passages = gains(a, b);
  return [
    headline(finding(a, b, found)),
    warnings,
    sides(a, b),
    overall(found),
    passages,
    domains(
      found,
      isTask(b) ? "The loss on the right answers, by domain" : "By domain",
      areSeeds(a, b) ? ["lower", "higher"] : ["better", "worse"],
    ),
    isTask(b) ? flipped(found) : moved(found),
    !(passages && a.has_tokens && b.has_tokens) && !isTask(b) && howToGetPassages(a, b, command),
    note("The same in the terminal: ", command),
  ];
}

const bestFirst = (p, q) => (isTask(p) ? q.acc - p.acc : p.bpb && q.bpb && p.bpb - q.bpb);

/** Returns the best of another recipe, or else another model or result, if there is one. */
function rivalOf(result, candidates) {
  const next = resultOf(boards[result.board]?.runner_up);
  const others = [next, ...candidates].filter(
    (one) => one && one.evaluation_id !== result.evaluation_id,
  );
  const models = others.filter((one) => one.model !== result.model);
  const isAlike = (one) => areAlike(one, result);
  const recipes = models.filter((one) => one.recipe !== result.recipe);
  return [...recipes, ...models, ...others].find(isAlike) ?? models[0] ?? others[0] ?? result;
}

/** Finds a result's model among those of a corpus, scored as much alike as can be. */
function counterpartOf(result, candidates) {
  if (!result || candidates.includes(result)) return result;
  const likeness = (one) =>
    ["cut", "engine", "dtype", "options"].filter((name) => one[name] === result[name]).length;
  const own = candidates.filter((one) => one.model === result.model);
  const current = own.filter((one) => one.board && !one.is_earlier_text);
  return (current.length ? current : own).sort((p, q) => likeness(q) - likeness(p))[0];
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
  const text = chooser("Corpus", "text", [], changeCorpus);
  const [sideA, sideB] = [
    ["A, the reference", "a"],
    ["B", "b"],
  ].map(([label, name]) =>
    chooser(label, name, [], () => {
      wanted = chosen();
      draw();
    }),
  );
  const chosen = () => [sideA, sideB].map((side) => resultOf(side.chosen()));
  let wanted; // the reader's pair, which outlasts a corpus that lacks one of them

  /** Where a side is not given, it takes the best against the next. */
  function offer(a, b) {
    const own = byText.get(text.chosen());
    if (!a && !b) [b, a] = [own[0], rivalOf(own[0], own)].sort(bestFirst);
    a ??= rivalOf(b, own);
    b ??= rivalOf(a, own);
    const hasCuts = new Set(own.map((one) => `${one.cut} ${one.dtype} ${one.engine}`)).size > 1;
    const label = (one) =>
      marked(one) + (hasCuts ? ` · ${one.cut} · ${one.engine} ${one.dtype}` : "");
    const options = [...new Set([...own, a, b])].map((one) => [one.key, label(one)]);
    sideA.offer(options, a.key);
    sideB.offer(options, b.key);
  }
  function changeCorpus() {
    const [a, b] = wanted.map((one) => counterpartOf(one, byText.get(text.chosen())));
    offer(a === b ? undefined : a, b);
    draw();
  }
  async function draw() {
    const [a, b] = chosen();
    remember("a", a.key);
    remember("b", b.key);
    made.ariaBusy = true;
    const parts = await partsOf(a, b);
    const [nowA, nowB] = chosen(); // the reader may have moved on meanwhile
    if (nowA !== a || nowB !== b) return;
    const absent = wanted.filter((one) => ![a.model, b.model].includes(one.model));
    const warnings = absent.map((one) =>
      h("p", { class: "warning wide" }, `${one.model} has no result on ${text.chosen()}.`),
    );
    made.querySelector(".parts").replaceChildren(...warnings, ...parts.flat().filter(Boolean));
    made.ariaBusy = false;
  }
  function onclick() {
    wanted = chosen().reverse();
    offer(...wanted);
    draw();
  }
  const swap = h("button", { class: "button", onclick }, "Swap");
  made.querySelector(".parts").before(h("div", { class: "fields" }, text, sideA, sideB, swap));
  const [firstWithPair] = [...byText].find(([, own]) => rivalOf(own[0], own) !== own[0]) ?? [];
  text.offer(texts, (askedA ?? askedB)?.corpus ?? recall("text") ?? firstWithPair);
  offer(askedA, askedB);
  wanted = chosen();
  await draw();
  return [made];
}
