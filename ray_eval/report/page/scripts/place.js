// Keeps the reader's place in the address: the open folds, the scroll position and the focus.

import { recall, remember } from "link";

const PAUSE = 120; // milliseconds. Browsers limit how often the address may change.
const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";
const main = document.querySelector("main");
let timer;

const focusablesIn = (element) => [...element.querySelectorAll(FOCUSABLE)];

/** A place is an element's id, and a number that says where in it. */
function recallPlace(name) {
  const [id, number] = recall(name)?.split("~") ?? [];
  return [document.getElementById(id), number && Number(number)];
}

/** It goes by a share of an element's height, so that it holds at another width too. */
function scrollPlace() {
  const isAbove = (one) => one.checkVisibility() && one.getBoundingClientRect().top < 1;
  const element = [...main.querySelectorAll("[id]")].findLast(isAbove);
  if (!element) return null;
  const { top, height } = element.getBoundingClientRect();
  return `${element.id}~${Number((-top / (height || 1)).toFixed(4))}`;
}

function focusPlace() {
  const focused = document.activeElement;
  const element = focused.closest("main [id]");
  return element && `${element.id}~${focusablesIn(element).indexOf(focused)}`;
}

function save() {
  clearTimeout(timer);
  if (main.ariaBusy === "true") return;
  remember("at", scrollPlace());
  remember("focus", focusPlace());
}

function saveSoon() {
  clearTimeout(timer);
  timer = setTimeout(save, PAUSE);
}

function focusOn(element) {
  if (!element.matches(FOCUSABLE)) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

export function restoreFolds() {
  for (const fold of main.querySelectorAll("details[id]")) {
    const [name, usual] = [`${fold.id}.open`, fold.open];
    if (recall(name)) fold.open = recall(name) === "yes";
    fold.ontoggle = () => remember(name, fold.open !== usual && (fold.open ? "yes" : "no"));
  }
}

/** A link that names only an element leads the focus there too. */
export function restorePlace() {
  const [element, share] = recallPlace("at");
  const [around, index] = recallPlace("focus");
  const box = element?.getBoundingClientRect();
  if (box) scrollBy(0, box.top + (share || 0) * box.height);
  if (around) focusOn(focusablesIn(around)[index] ?? around);
  else if (element && share === undefined) focusOn(element);
}

/** A link within the view keeps the reader's choices, and Back returns from any link. */
function follow(event) {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  save();
  const target = document.getElementById(link.hash.slice(1));
  if (!target) return;
  event.preventDefault();
  history.pushState(null, "");
  remember("at", target.id);
  remember("focus", null);
  restorePlace();
}

history.scrollRestoration = "manual";
addEventListener("scroll", saveSoon);
addEventListener("focusin", saveSoon);
addEventListener("popstate", () => clearTimeout(timer));
addEventListener("click", follow);
