"""Measures what a browser drew: the contrast of its texts, and the numbers that it cut."""

_TEXTS = """
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const texts = [];
  while (walker.nextNode()) texts.push(walker.currentNode);
  const shown = texts.filter((one) => one.data.trim() && one.parentElement.checkVisibility());
  const around = (element) => (element ? [element, ...around(element.parentElement)] : []);
"""
# A canvas blends the backgrounds, and the ratio is WCAG's.
_CONTRASTS = """
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function luminance(colours) {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  return shown.flatMap(({ data, parentElement: element }) => {
    const behind = around(element).map((one) => getComputedStyle(one).backgroundColor).reverse();
    const label = getComputedStyle(element, "::before");
    const { color, fill } = getComputedStyle(element);
    const inks = [element instanceof SVGElement ? fill : color];
    if (label.content !== "none" && label.display !== "none") inks.push(label.color);
    return inks.map((ink) => {
      const both = [luminance(behind), luminance([...behind, ink])];
      return [Math.max(...both) / Math.min(...both), data.trim()];
    });
  });
"""
_CUT_NUMBERS = r"""
  return shown.flatMap((text) => {
    const frames = around(text.parentElement)
      .filter((one) => getComputedStyle(one).overflowX !== "visible")
      .map((one) => one.getBoundingClientRect());
    const edges = [0, innerWidth, ...frames.flatMap((box) => [box.left, box.right])];
    const isCut = ({ 0: digits, index }) => {
      const range = new Range();
      range.setStart(text, index);
      range.setEnd(text, index + digits.length);
      const boxes = [...range.getClientRects()].filter((box) => box.width);
      const isAcross = (box) => edges.some((x) => box.left < x - 1 && x + 1 < box.right);
      return boxes.some((box) => box.top > boxes[0].top + 2 || isAcross(box));
    };
    const plain = text.data.replace(/[0-9a-f]{16,}/g, (hash) => "x".repeat(hash.length));
    return [...plain.matchAll(/\d[\d.,]*\d/g)].some(isCut) ? [text.data.trim()] : [];
  });
"""


def least_contrast(page):
    """The lowest ratio on the page, with its text."""
    return min(page.evaluate(f"(() => {{{_TEXTS}{_CONTRASTS}}})()"))


def cut_numbers(page):
    """The texts in which a number is broken over two lines, or lies across a frame's edge."""
    return page.evaluate(f"(() => {{{_TEXTS}{_CUT_NUMBERS}}})()")
