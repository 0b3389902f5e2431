// Builds elements. A string becomes a text node, and never markup.

import { recall, remember } from "link";

function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const h = (tag, ...rest) => filled(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

export const note = (...text) => h("p", { class: "note" }, text);

export const section = (id, title, lead, ...parts) =>
  h(
    "section",
    { id },
    h("h2", {}, title),
    lead && h("p", { class: "lead" }, lead),
    h("div", { class: "parts" }, parts),
  );

/** Makes a labelled list of [value, text] options, whose choice goes into the link. */
export function chooser(label, name, options, onChange) {
  const select = h("select", { name });
  // The style sheet draws this over the list, which would cut a long name before its step.
  const showChosen = () => (field.dataset.chosen = select.selectedOptions[0]?.text ?? "");
  const onchange = () => {
    showChosen();
    remember(name, select.value);
    onChange();
  };
  const field = h("label", { class: "field", onchange }, h("span", {}, label), select);
  field.offer = (offered, value = recall(name)) => {
    select.replaceChildren(...offered.map(([value, text]) => h("option", { value }, text)));
    select.selectedIndex = Math.max(
      offered.findIndex(([one]) => one === value),
      0,
    );
    showChosen();
  };
  field.chosen = () => select.value;
  field.offer(options);
  return field;
}
