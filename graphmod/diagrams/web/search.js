// Finding parts of the whole diagram by their words.

const ESCAPE = /\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U000([0-9a-f]{5}))/g;

// Without what the eye does not tell apart: case, Unicode form, kinds of space and invisible marks. A name that is
// pasted from an error has escapes.
function plain(text) {
  return text
    .replace(ESCAPE, (_, ...digits) => String.fromCodePoint(parseInt(digits.find(Boolean), 16)))
    .replace(/\p{Default_Ignorable_Code_Point}/gu, "")
    .normalize("NFKD")
    .toLowerCase()
    .toUpperCase()
    .replaceAll("I\u0307", "I")
    .normalize("NFKC")
    .replaceAll("\u2192", "->")
    .replace(/\s+/g, " ")
    .trim();
}

const textsOf = lines => lines.map(([text]) => text);

// From the most telling to the least.
function wordsOf(data, part, view) {
  const { card, heading = card, reads } = part[view];
  const own = !part.isBox;
  const weights = own ? part.weights.flatMap(key => data.weights[key].names) : [];
  const moves = own ? reads.flatMap(read => textsOf(labelOf([], read.moves ?? []))) : [];
  const chips = textsOf(heading.chips.flat());
  return [
    [part.path],
    [heading.title, ...data.teams[part.team]],
    weights,
    [heading.tooltip, ...textsOf(heading.lines), ...chips, ...moves],
  ];
}

// Lower is better: all words that are the query come before those that only hold it.
function rankOf(groups, query, holds) {
  const exact = groups.slice(0, -1).findIndex(words => words.includes(query));
  const like = groups.findIndex(words => words.some(holds));
  return exact >= 0 ? exact : like >= 0 ? groups.length + like : null;
}

// Each match is a part and the view in which it matches best. Where all copies of a folded part match, they count
// as one.
function findMatches(data, query, views, fold) {
  const ranks = new Map();
  const isDevice = data.teams.some(team => team.map(plain).includes(query)); // Then `cuda:1` is no part of `cuda:10`.
  const holds = word =>
    word
      .split(query)
      .slice(1)
      .some(rest => !(isDevice && /^\d/.test(rest)));
  for (const view of views) {
    for (const part of data.whole.filter(part => part.path)) {
      part[view].words ??= wordsOf(data, part, view).map(words => words.map(plain));
      const rank = rankOf(part[view].words, query, holds);
      if (rank !== null && rank < (ranks.get(part)?.rank ?? Infinity)) ranks.set(part, { part, view, rank });
    }
  }
  for (const { copies } of fold ? data.folded : []) {
    if (copies.every(copy => ranks.get(copy)?.rank >= ranks.get(copies[0])?.rank))
      for (const copy of copies.slice(1)) ranks.delete(copy);
  }
  return [...ranks.values()].sort((a, b) => a.rank - b.rank || a.part.key - b.part.key);
}

// Words that only folding makes, such as a closed box's total or that of an edge.
function findShown(scenes, query) {
  return scenes.flatMap(scene => {
    const holds = texts => texts.some(text => plain(text).includes(query));
    const readers = new Set(scene.edges.filter(edge => holds(textsOf(edge.lines))).map(edge => edge.reader));
    const items = [...scene.shown.values()].filter(
      item =>
        readers.has(item) ||
        holds([...item.face.querySelectorAll(".name, .line, .chip")].map(each => each.textContent)),
    );
    return items.map(({ part, view }) => ({ part, view }));
  });
}
