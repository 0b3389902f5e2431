// Unpacks what page/packing.py put into the page, each part when it is asked for.

const packed = JSON.parse(document.getElementById("packed").textContent);

function unpacked(name) {
  const bytes = Uint8Array.from(atob(packed[name]), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

/** Turns an object of columns into rows. */
function rowsOf(columns) {
  const names = Object.keys(columns);
  return columns[names[0]].map((_, n) => {
    const row = {};
    for (const name of names) row[name] = columns[name][n];
    return row;
  });
}

const index = await unpacked("index").json();
export const results = rowsOf(index.results);
export const { boards, failures, record: RECORD, other_parts: OTHER_PARTS } = index;
export const isTask = (result) => result.protocol === "task";

/** Returns a command line that reads this store. */
export const commandOf = (...words) => `ray-eval ${words.join(" ")} --out ${index.out}`;

/** Finds a result by its key, or by its id alone if it has since got another name. */
export const resultOf = (key) =>
  results.find((one) => one.key === key) ??
  results.find((one) => one.evaluation_id === key?.split("-")[0]);

const tables = {}; // each domain's curve asks for them again

/** Returns its `domains` and `baselines`, or null if the page had no room for them. */
export async function tablesOf(result) {
  const name = `tables/${result.evaluation_id}`;
  if (!packed[name]) return null;
  const { domains, baselines, metrics } = await (tables[name] ??= unpacked(name).json());
  return {
    domains: rowsOf(domains),
    baselines: rowsOf(baselines),
    metrics: metrics && rowsOf(metrics),
  };
}

/** Returns its `spans` and `documents` with their losses, or null if the page had no room. */
export async function lossesOf(result) {
  if (!result.outline) return null;
  const outline = await unpacked(`outline/${result.outline}`).json();
  const buffer = await unpacked(`losses/${result.evaluation_id}`).arrayBuffer();
  const numbers = new (index.float_bytes === 8 ? Float64Array : Float32Array)(buffer).values();
  const [spans, documents] = [outline.spans, outline.documents].map(rowsOf);
  const parts = result.emitted_tokens ? OTHER_PARTS : [];
  for (const name of ["nll", ...parts.map((part) => `${part}_nll`)]) {
    for (const span of spans) span[name] = numbers.next().value;
  }
  for (const name of isTask(result) ? index.answers : []) {
    for (const question of documents) question[name] = numbers.next().value;
  }
  const asked = `questions/${result.corpus_fingerprint}`;
  const texts = packed[asked] ? await unpacked(asked).json() : {};
  for (const one of documents) one.question = texts[one.document];
  const byNumber = new Map(
    documents.map((one) => [one.document, Object.assign(one, { tokens: 0, bytes: 0, nll: 0 })]),
  );
  for (const span of spans) {
    for (const name of ["tokens", "bytes", "nll"]) byNumber.get(span.document)[name] += span[name];
  }
  return { spans, documents };
}
