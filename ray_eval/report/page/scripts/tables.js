// Lets the reader sort and filter tables: those that came with the page, and those made here.

import { h, note } from "elements";
import { recall, remember } from "link";

const SHOWN = 15;
const FEW = 10; // so few rows need no filter
const collator = new Intl.Collator("en", { numeric: true });

/** A missing value comes last, whichever way the order goes. */
function ordered(rows, column, way) {
  const order = (a, b) => (typeof a === "string" ? collator.compare(a, b) : a - b);
  const keyed = rows.map((row) => [row.value(column), row]);
  keyed.sort(([a], [b]) =>
    a == null || b == null ? (a == null) - (b == null) : way * order(a, b),
  );
  return keyed.map(([, row]) => row);
}

/** A sort goes by its column's title, since columns come and go. A repeated one is numbered. */
function namesOf(headers) {
  const titles = headers.map((header) => header.textContent);
  return titles.map((title, n) => (titles.indexOf(title) === n ? title : `${title} ${n + 1}`));
}

/** Keeps its elements' texts apart, so that the end of one and the start of the next is no word. */
const textIn = (node) =>
  node.firstChild ? ` ${[...node.childNodes].map(textIn).join("")} ` : node.textContent;

/** Each row gives the `text` to look for a word in, its `value` in a column and its `element`. */
function control(card, rows, { shown = SHOWN, search = "Filter", isSearched = rows.length > FEW }) {
  const [sort, order, find, most] = ["sort", "order", "find", "rows"].map(
    (name) => `${card.id}.${name}`,
  );
  const headers = [...card.querySelectorAll("th")];
  const names = namesOf(headers);
  const choose = (name, value) => {
    remember(name, value);
    draw();
  };
  const limit = () => Number(recall(most)) || shown;
  const told = h("span", { role: "status" });
  const more = h("button", { onclick: () => choose(most, limit() + 100) }, "Show more");

  function draw() {
    // The address may hold a filter from when this table had more rows, and so a box.
    const words = ((isSearched && recall(find)) || "").toLowerCase().split(" ").filter(Boolean);
    const has = (row) => words.every((word) => row.text(word).toLowerCase().includes(word));
    const column = names.indexOf(recall(sort));
    const way = recall(order) ? -1 : 1;
    const found = headers[column] ? ordered(rows.filter(has), column, way) : rows.filter(has);
    const some = found.slice(0, limit());
    card.querySelector("tbody").replaceChildren(...some.map((row) => row.element()));
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column]?.setAttribute("aria-sort", way > 0 ? "ascending" : "descending");
    const tally = `${some.length} of ${found.length.toLocaleString("en")}${words.length ? " that match" : ""}`;
    told.textContent = some.length === rows.length ? "" : found.length ? tally : "Nothing matches.";
    more.hidden = some.length === found.length;
  }

  for (const [n, header] of rows.length > 1 ? headers.entries() : []) {
    const onclick = () => {
      remember(order, recall(sort) === names[n] && !recall(order) && "descending");
      choose(sort, names[n]);
    };
    if (header.textContent) header.replaceChildren(h("button", { onclick }, ...header.childNodes));
  }
  const table = card.querySelector(".scroll");
  if (isSearched) {
    const oninput = ({ target }) => choose(find, target.value);
    const labels = { placeholder: search, "aria-label": search };
    table.before(h("input", { type: "search", value: recall(find), oninput, ...labels }));
  }
  table.after(h("p", { class: "more" }, told, more));
  draw();
}

export function controlTable(card) {
  const rows = [...card.querySelectorAll("tbody tr")].map((tr) => ({
    text: () => textIn(tr),
    value: (column) => {
      const { dataset, textContent, classList } = tr.cells[column];
      return dataset.value
        ? Number(dataset.value)
        : classList.contains("name")
          ? textContent
          : null;
    },
    element: () => tr,
  }));
  const whole = { shown: rows.length, isSearched: false };
  control(card, rows, card.classList.contains("whole") ? whole : {});
}

function cellOf(column, row) {
  const { text, note, href, style, bar } = column.cell(row);
  const value = column.value?.(row);
  const attributes = {
    class: [column.style, style].filter(Boolean).join(" "),
    "data-label": column.title,
    "data-value": typeof value === "number" && value,
  };
  const drawn = bar && Object.entries(bar).map(([name, share]) => `--${name}:${share}`);
  return h(
    "td",
    attributes,
    href ? h("a", { href }, text) : text,
    note && h("small", {}, note),
    drawn && h("i", { style: drawn.join(";") }),
  );
}

/** A column has a `title`, and gives a row's `cell` and the `value` to sort it by. */
export function table(id, title, columns, rows, options = {}) {
  const headers = columns.map((one) => h("th", { scope: "col", class: one.style }, one.title));
  const drawn = h("table", {}, h("thead", {}, h("tr", {}, headers)), h("tbody"));
  const card = h(
    "div",
    { id, class: options.isHalf ? "card" : "card wide" },
    title && h("h3", {}, title),
    h("div", { class: "scroll" }, drawn),
    options.note && note(options.note),
  );
  const texts = new Map();
  function shownText(row) {
    if (!texts.has(row)) {
      const cells = columns.map((column) => column.cell(row));
      texts.set(row, cells.flatMap(({ text, note }) => [text, note || ""]).join(" "));
    }
    return texts.get(row);
  }
  const { text = shownText } = options;
  const described = rows.map((row) => ({
    text: (word) => text(row, word),
    value: (column) => columns[column].value?.(row),
    element: () =>
      h(
        "tr",
        {},
        columns.map((column) => cellOf(column, row)),
      ),
  }));
  control(card, described, options);
  return card;
}
