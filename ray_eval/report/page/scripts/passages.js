// Reads out the piece of a passage that the pointer or the arrow keys are on.

export function controlPassage(card) {
  const [text, readout] = [".text", ".readout"].map((part) => card.querySelector(part));
  let current;
  function select(piece) {
    if (piece?.parentNode !== text) return;
    current?.classList.remove("current");
    (current = piece).classList.add("current");
    readout.textContent = piece.title;
  }
  text.tabIndex = 0;
  text.onpointerover = ({ target }) => select(target);
  text.onkeydown = (event) => {
    const ways = ["previousElementSibling", "nextElementSibling"];
    if (text.matches(":dir(rtl)")) ways.reverse();
    const way = { ArrowLeft: ways[0], ArrowRight: ways[1] }[event.key];
    if (way) select(current ? current[way] : text.firstElementChild);
  };
}
