// Fits the view to the window, so that no number is cut.

const main = document.querySelector("main");
const BEFORE_STEP = /(?<=[\p{L}_=/])(?=\d{3})/u;

/** The rows of a table that is too wide become blocks, as all do on a narrow screen. */
function stackWideTables() {
  const frames = [...main.querySelectorAll(".scroll")];
  const place = scrollY;
  for (const frame of frames) frame.classList.remove("stacked");
  const wide = frames.filter((frame) => frame.scrollWidth > frame.clientWidth + 1);
  for (const frame of wide) frame.classList.add("stacked");
  if (scrollY !== place) scrollTo(0, place); // The page was shorter for a moment.
}

/** Lets a long name, such as global_step143000, break before its step and not within it. */
function breakBeforeSteps() {
  const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode;
    const at = text.data.search(BEFORE_STEP);
    if (at > 0 && !text.parentElement.closest("svg, select, .text")) {
      text.splitText(at).before(document.createElement("wbr"));
    }
  }
}

export function fit() {
  breakBeforeSteps();
  stackWideTables();
  changes.takeRecords();
}

const isPart = (node) => node.matches?.("tr, :has(tr), .chart");
const changes = new MutationObserver((records) => {
  if (records.some((record) => [...record.addedNodes].some(isPart))) fit();
});
changes.observe(main, { childList: true, subtree: true });
addEventListener("resize", stackWideTables);
main.addEventListener("toggle", stackWideTables, true);
