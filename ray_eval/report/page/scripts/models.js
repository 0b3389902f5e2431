// Lists every stored result, and the models that failed. Two results can be picked to compare.

import { chooser, h, section } from "elements";
import { column, linkToComparison, linkToResult, textColumn } from "figures";
import { recall, remember } from "link";
import { boards, failures, isTask, resultOf, results } from "store";
import { table } from "tables";

const SHORTEST_ID = 6; // a shorter word would begin some id by accident

const isFailure = (row) => !row.evaluation_id;
const corpusOf = (row) => row.corpus ?? "every corpus";
const canPair = (a, b) =>
  isTask(a) === isTask(b) &&
  (a.corpus === b.corpus || a.corpus_fingerprint === b.corpus_fingerprint);

/** Gives a series or a recipe only where the model's name does not. */
function noteOn(row) {
  const isNews = (name) => row[name]?.split("*").some((part) => !row.model.includes(part));
  const groups = ["series", row.recipe !== row.series && "recipe"].filter(isNews);
  const remarks = isFailure(row) ? [`failed: ${row.reason ?? ""}`] : [row.marks, ...row.tags];
  return [...remarks, ...groups.map((name) => `${name} ${row[name]}`)].filter(Boolean).join(", ");
}

function searched(row, word) {
  const isId = word.length >= SHORTEST_ID && row.evaluation_id?.startsWith(word);
  const patterns = word.includes("*") ? [row.series, row.recipe] : [];
  return isId ? word : [row.model, noteOn(row), corpusOf(row), ...patterns].join(" ");
}

export function modelsView() {
  let picked = ["a", "b"].map((side) => resultOf(recall(side))).filter(Boolean);
  picked = picked.filter((one) => canPair(picked[0], one));
  const tray = h("p", { class: "tray", role: "status" });
  function showPicked() {
    const [a, b] = picked;
    remember("a", a?.key);
    remember("b", b?.key);
    const link = b && h("a", { class: "button", href: linkToComparison(a, b) }, "Compare");
    const told = b
      ? `${b.model} against ${a.model}`
      : a && `Pick another on ${a.corpus} to compare with ${a.model}.`;
    tray.replaceChildren(...[told && h("span", {}, told), link].filter(Boolean));
    for (const box of made.querySelectorAll("td input")) {
      box.checked = picked.some((one) => one.key === box.value);
    }
  }
  function box(result) {
    const onchange = ({ target }) => {
      picked = target.checked
        ? [...picked.slice(0, 1).filter((one) => canPair(one, result)), result]
        : picked.filter((one) => one !== result);
      showPicked();
    };
    const state = { value: result.key, checked: picked.includes(result), onchange };
    // The tray is many Tabs away, so its link comes next after a ticked box too.
    const onclick = () => tray.querySelector("a").click();
    return [
      h("input", { type: "checkbox", "aria-label": `Compare ${result.model}`, ...state }),
      h("button", { class: "button shortcut", "aria-label": "Compare the two", onclick }),
    ];
  }

  const titles = Object.entries(boards).map(([number, { title }]) => [number, title]);
  const board = chooser("Corpus", "board", [["", "All"], ...titles], draw);
  const lead = "Every stored result. Open one to see its scores, or tick two to compare them.";
  const made = section("models", "Models", lead);
  function draw() {
    const only = boards[board.chosen()];
    const rows = [
      ...results.filter((one) => !only || boards[one.board] === only),
      ...failures.filter((one) => !only || [null, only.corpus].includes(one.corpus)),
    ];
    const columns = [
      { title: "", style: "rank", cell: (one) => ({ text: !isFailure(one) && box(one) }) },
      textColumn(
        "model",
        (one) => one.model,
        (one) => ({
          href: linkToResult(one),
          note: isFailure(one) ? h("span", { class: "fail" }, noteOn(one)) : noteOn(one),
        }),
      ),
      textColumn("corpus", corpusOf, (one) => ({ note: one.cut })),
      {
        title: "rank",
        value: (one) => one.rank,
        cell: (one) => ({ text: `${one.rank ?? "–"}${one.is_tied ? "=" : ""}` }),
      },
      rows.some((one) => one.step !== null) && column("step"),
      rows.some((one) => isTask(one) && !isFailure(one)) && column("acc", undefined, "strong"),
      column("bpb", undefined, "strong"),
      column("ppl"),
      column("bytes_per_token"),
    ];
    made.querySelector(".parts").replaceChildren(
      table("results", "", columns.filter(Boolean), rows, {
        shown: 50,
        search: "Find by name, tag or series",
        isSearched: true,
        text: searched,
        note: "Intervals can overlap where a paired comparison tells two models apart.",
      }),
    );
  }
  made.querySelector(".parts").before(h("div", { class: "fields" }, board));
  draw();
  showPicked();
  return [made, tray];
}
