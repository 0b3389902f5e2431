// Puts each name beside its mark, where it covers no other name and no mark.

const HEIGHT = 16;
const MARK = 8; // half the width that a mark keeps free
const DISTANCES = [10, 24, 42, 64, 90];
// Right and left come first, since a name is easiest to match with a mark on its own line.
const ANGLES = [0, 180, -35, 145, 35, -145, -65, 115, 65, -115, -90, 90];

const overlap = (a, b) =>
  a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

const around = ({ x, y }, reach) => ({
  x: x - reach,
  y: y - reach,
  width: 2 * reach,
  height: 2 * reach,
});

/** Lists the boxes that a name could take, nearest first. Each has the `end` of its leader. */
function placesFor(label, bounds) {
  const width = label.element.getComputedTextLength();
  return DISTANCES.flatMap((distance) =>
    ANGLES.map((angle) => {
      const [across, down] = [Math.cos, Math.sin].map((f) => f((angle * Math.PI) / 180));
      const reach = distance + (label.is_chosen ? 6 : 2);
      const end = { x: label.x + reach * across, y: label.y + reach * down };
      const centred = Math.max(Math.min(end.x - width / 2, bounds.right - width), bounds.left);
      const isUpright = Math.abs(angle) === 90;
      const x = isUpright ? centred : across > 0 ? end.x : end.x - width;
      const y = end.y - (HEIGHT / 2) * (1 - down);
      return { x, y, width, height: HEIGHT, end, isFar: distance > DISTANCES[0] };
    }),
  ).filter(
    ({ x, y }) =>
      x >= bounds.left &&
      x + width <= bounds.right &&
      y >= bounds.top &&
      y + HEIGHT <= bounds.bottom,
  );
}

/** Returns small boxes along a line, from `skipped` pixels after its start. */
function along(from, to, skipped = 0) {
  const length = Math.hypot(to.x - from.x, to.y - from.y);
  return Array.from({ length: (length - skipped) / 4 }, (_, n) => {
    const share = 1 - (4 * n) / length;
    return around({ x: from.x + share * (to.x - from.x), y: from.y + share * (to.y - from.y) }, 1);
  });
}

/**
 * Each label has the `x` and `y` of its mark, and a text `element`. The first ones choose first,
 * and one that finds no room is left out. A name crosses one of the `lines` only if it must.
 * Returns the ends of the leaders, which join marks with their names.
 */
export function placeLabels(labels, bounds, obstacles, lines) {
  const marks = labels.map((label) => around(label, label.is_chosen ? MARK + 4 : MARK));
  const onLines = lines.flatMap(([from, to]) => along(from, to));
  const [names, onLeaders, leaders] = [[], [], []];
  const isClear = (box, others) => !others.some((other) => overlap(box, other));
  for (const label of labels) {
    const others = labels.filter((other) => other !== label);
    const taken = [...obstacles, ...marks, ...names, ...onLeaders];
    const inTheWay = [...names, ...others.map((other) => around(other, MARK - 3))];
    const places = placesFor(label, bounds);
    const free = places.filter(
      (box) =>
        isClear(box, taken) && along(label, box.end, MARK).every((at) => isClear(at, inTheWay)),
    );
    // Without a leader, a name near another mark could be taken for that one's.
    const isLonely = (box) => others.every((other) => !overlap(box, around(other, 3 * MARK)));
    const offLines = free.filter((box) => isClear(box, onLines));
    const place =
      offLines.find((box) => !box.isFar && isLonely(box)) ??
      offLines[0] ??
      free[0] ??
      (label.is_chosen && places[0]);
    if (!place) {
      label.element.remove();
      continue;
    }
    label.element.setAttribute("x", place.x);
    label.element.setAttribute("y", place.y + HEIGHT / 2);
    names.push(place);
    if (place.isFar || !isLonely(place)) {
      onLeaders.push(...along(label, place.end, MARK));
      leaders.push([label.x, label.y, place.end.x, place.end.y]);
    }
  }
  return leaders;
}
