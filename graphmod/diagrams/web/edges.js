// The edges and sums between the cards that are shown. They are those that views.py and backward.py give when the same
// boxes are closed, which a test holds them to. All the words for one value come from there.

const MOST_LINES = 8;
const MOST_SUMS = 4;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const TENTHS = new Intl.NumberFormat("en", {
  minimumFractionDigits: 1,
  maximumFractionDigits: 1,
  roundingMode: "halfEven",
  useGrouping: false,
});

const nameOf = part => part.path || part.forward.card.title;
const counted = number => number.toLocaleString("en");

// The map's entry, which is made if there is none.
function entryOf(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

function formatBytes(size) {
  let unit = 0;
  while (size >= 1024 && unit < UNITS.length - 1) {
    size /= 1024;
    unit++;
  }
  return `${unit ? TENTHS.format(size) : size} ${UNITS[unit]}`;
}

// The lines of each value on an edge. Of many, the first and last stay, and whatever has a flaw.
function abridged(entries) {
  const first = JSON.stringify(entries[0]);
  const lines = entries.flat();
  if (entries.length > 2 && entries[0].length === 1 && entries.every(entry => JSON.stringify(entry) === first)) {
    return [[`${counted(entries.length)} \u00d7 ${lines[0][0]}`, lines[0][1]]];
  }
  if (lines.length <= MOST_LINES || entries.length < 4) return lines;
  const flaws = new Map(
    entries
      .slice(2, -1)
      .flat()
      .filter(([, tone]) => tone === "flaw"),
  );
  return [
    ...entries[0],
    ...entries[1],
    [`\u2026 ${counted(entries.length - 3)} more`, "detail"],
    ...[...flaws].slice(0, 2),
    ...entries.at(-1),
  ];
}

// For values that share an edge: the lines of each, and the total of their bytes.
function labelOf(entries, moves) {
  const totals = new Map();
  for (const [kind, size] of moves) totals.set(kind, (totals.get(kind) ?? 0) + size);
  return [
    ...abridged(entries.filter(lines => lines.length)),
    ...[...totals].map(([kind, size]) => [`${kind} ${formatBytes(size)}`, "move"]),
  ];
}

// A value that is read more than once has a sum. Many of one maker's share a sign.
function findSums(cards, makerOf) {
  const values = new Map();
  const byMaker = new Map();
  for (const reader of cards) {
    for (const read of reader.part.backward.reads.filter(read => read.term)) {
      const found = entryOf(values, read.value, () => ({
        value: read.value,
        maker: makerOf(read),
        readers: [],
        counts: new Map(),
        terms: 0,
      }));
      found.readers.push(reader);
      for (const copy of read.copies ?? [read.value]) {
        found.counts.set(copy, (found.counts.get(copy) ?? 0) + 1);
        found.terms = Math.max(found.terms, found.counts.get(copy));
      }
    }
  }
  const summed = [...values.values()].filter(each => each.terms > 1).sort((a, b) => a.value - b.value);
  for (const each of summed) entryOf(byMaker, each.maker, () => []).push(each);
  return [...byMaker].flatMap(([maker, all]) =>
    (all.length > MOST_SUMS ? [all] : all.map(each => [each])).map(group => ({
      maker,
      values: group.map(each => each.value),
      readers: group.flatMap(each => each.readers),
      words:
        `the ${group.length > 1 ? "sums of the" : `sum of ${group[0].terms}`} gradients` +
        ` of ${maker.part.names ?? nameOf(maker.part)}`,
    })),
  );
}

function findEdges(view, cards, makerOf, sums) {
  const edges = new Map();
  const joined = new Set();
  const connect = (maker, reader, lines, { idle = false, carried = false, moves = [] }) => {
    const key = [maker.part.key, reader.part.key, idle, carried].join();
    const edge = entryOf(edges, key, () => ({ maker, reader, idle, carried, entries: [], moves: [], pieces: [] }));
    edge.entries.push(lines);
    edge.moves.push(...moves);
  };
  for (const reader of cards) {
    for (const read of reader.part[view].reads) {
      const maker = makerOf(read);
      const sum = read.term && sums.get(read.value);
      if (sum && !joined.has(read.value)) {
        joined.add(read.value);
        connect(maker, sum, maker.part.sums[read.value], {});
      }
      if (sum) connect(sum, reader, read.term, read);
      else connect(maker, reader, read.from?.[maker.part.key] ?? read.lines, read);
    }
  }
  return [...edges.values()].map(edge => ({ ...edge, lines: labelOf(edge.entries, edge.moves) }));
}
