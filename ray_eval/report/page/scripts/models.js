// Lists every stored result. Two can be picked to compare.

import { chooser, h, section } from "elements";
import { column, linkToComparison, linkToResult, textColumn } from "figures";
import { recall, remember } from "link";
import { boards, isTask, resultOf, results } from "store";
import { table } from "tables";

const SHORTEST_ID = 6; // a shorter word would be found in ids by accident

function searched({ model, series, recipe, tags, corpus, marks, evaluation_id: id }, word) {
  const names = [model, series, recipe, ...tags, corpus, marks];
  return [...names, word.length < SHORTEST_ID ? "" : id].join(" ");
}

export function modelsView() {
  let picked = ["a", "b"].map((side) => resultOf(recall(side))).filter(Boolean);
  const tray = h("p", { class: "tray", role: "status" });
  function showPicked() {
    const [a, b] = picked;
    remember("a", a?.key);
    remember("b", b?.key);
    const link = b && h("a", { class: "button", href: linkToComparison(a, b) }, "Compare");
    const told = b
      ? `${b.model} against ${a.model}`
      : a && `Pick another to compare with ${a.model}.`;
    tray.replaceChildren(...[told && h("span", {}, told), link].filter(Boolean));
    for (const box of made.querySelectorAll("td input")) {
      box.checked = picked.some((one) => one.key === box.value);
    }
  }
  function box(result) {
    const onchange = ({ target }) => {
      picked = target.checked
        ? [...picked.slice(0, 1), result]
        : picked.filter((one) => one !== result);
      showPicked();
    };
    const state = { value: result.key, checked: picked.includes(result), onchange };
    return h("input", { type: "checkbox", "aria-label": `Compare ${result.model}`, ...state });
  }

  const titles = Object.entries(boards).map(([number, { title }]) => [number, title]);
  const board = chooser("Corpus", "board", [["", "All"], ...titles], draw);
  const lead = "Every stored result. Open one to see its scores, or tick two to compare them.";
  const made = section("models", "Models", lead);
  function draw() {
    const rows = results.filter((one) => !board.chosen() || `${one.board}` === board.chosen());
    const columns = [
      { title: "", style: "rank", cell: (one) => ({ text: box(one) }) },
      textColumn(
        "model",
        (one) => one.model,
        (one) => ({
          href: linkToResult(one),
          note: [one.marks, ...one.tags].filter(Boolean).join(", "),
        }),
      ),
      textColumn(
        "corpus",
        (one) => one.corpus,
        (one) => ({ note: one.cut }),
      ),
      {
        title: "rank",
        value: (one) => one.rank,
        cell: (one) => ({ text: `${one.rank ?? "–"}${one.is_tied ? "=" : ""}` }),
      },
      rows.some((one) => one.step !== null) && column("step"),
      rows.some(isTask) && column("acc", undefined, "strong"),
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
