// Shows the view that the address names.

import { chart } from "charts";
import { comparisonView } from "comparison";
import { fit } from "fitting";
import { drawFrontier } from "frontier";
import { linkTo, recall } from "link";
import { modelView } from "model";
import { modelsView } from "models";
import { controlPassage } from "passages";
import { restoreFolds, restorePlace } from "place";
import { results } from "store";
import { controlTable } from "tables";
import { training } from "training";

const main = document.querySelector("main");

/** A view that came with the page starts from a fresh copy each time that it is shown. */
function fromPage(name) {
  const original = document.getElementById(name);
  return () => {
    const view = original.cloneNode(true);
    view.querySelectorAll(".table").forEach(controlTable);
    view.querySelectorAll(".passage").forEach(controlPassage);
    view.querySelectorAll("[data-frontier]").forEach(drawFrontier);
    for (const place of view.querySelectorAll("[data-chart]")) {
      place.replaceWith(chart(place.id, JSON.parse(place.dataset.chart)));
    }
    return view;
  };
}

const [summary, details] = ["summary", "details"].map(fromPage);
const VIEWS = {
  summary: () => [summary(), training()],
  models: modelsView,
  model: modelView,
  ...(results.length && { compare: comparisonView }),
  details: () => [details()],
};
let showings = 0;

async function show() {
  const name = Object.hasOwn(VIEWS, recall("view")) ? recall("view") : "summary";
  const own = ++showings;
  main.setAttribute("aria-busy", true);
  const parts = await VIEWS[name]();
  if (own !== showings) return;
  main.replaceChildren(...parts.filter(Boolean));
  for (const tab of document.querySelectorAll("nav a")) {
    const isCurrent = tab.hash === linkTo({ view: name === "model" ? "models" : name });
    tab.setAttribute("aria-current", isCurrent && "page");
  }
  if (own > 1) main.focus({ preventScroll: true });
  restoreFolds();
  fit();
  scrollTo(0, 0);
  restorePlace();
  // Charts are drawn in the next frame, and their notes then take up room.
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  if (own !== showings) return;
  restorePlace();
  main.setAttribute("aria-busy", false);
}

document.documentElement.classList.add("live");
addEventListener("hashchange", show);
await show();
