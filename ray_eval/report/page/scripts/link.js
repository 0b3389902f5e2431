// All that the reader has chosen is kept after the address's #, so the address is a link to it.

/** An address such as #failures names only a place. */
const chosen = () => new URLSearchParams(location.hash.slice(1).replace(/^[^=]+$/, "at=$&"));

export const recall = (name) => chosen().get(name);
export const linkTo = (choices) => `#${new URLSearchParams(choices)}`;

/** An empty value forgets the choice. */
export function remember(name, value) {
  const all = chosen();
  if (value) all.set(name, value);
  else all.delete(name);
  history.replaceState(null, "", linkTo(all));
}
