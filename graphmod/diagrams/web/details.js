// The panel about one part. Its neighbours are those of the whole diagram, whatever is folded or closed.

const MOST_LISTED = 300;

const blocksIn = part => (part.isBox ? part.inner.flatMap(blocksIn) : [part]);
// The blocks of the whole diagram that a part stands for.
const originalsOf = part => blocksIn(part).flatMap(block => block.copies ?? [block]);

function addList(panel, heading, entries, add) {
  if (entries.length) element("h3", "", panel, heading);
  entries.slice(0, MOST_LISTED).forEach(add);
  if (entries.length > MOST_LISTED) addLines(panel, [[`and ${counted(entries.length - MOST_LISTED)} more`, "detail"]]);
}

// A long name breaks after a dot.
function addName(parent, name) {
  for (const piece of name.split(/(?<=\.)/)) parent.append(piece, element("wbr"));
}

// A shared weight is called by its name within the part.
function addWeight(panel, { names, facts, tone }, part) {
  const name = names.find(name => name.startsWith(`${part.path}.`)) ?? names[0];
  const others = names.filter(other => other !== name);
  const also = others.length
    ? `, also ${others[0]}${others.length > 1 ? ` and ${counted(others.length - 1)} more` : ""}`
    : "";
  const line = element("div", `line weight ${tone}`, panel);
  addName(line, name);
  line.append(" ", element("span", tone === "plain" ? "detail" : "", null, facts + also));
}

// A value shows once for each turn at which it is read. Those that have the same lines are counted.
function addValues(panel, reads) {
  const entries = [...new Map(reads.map(read => [`${read.value} ${read.turn}`, read.lines])).values()];
  const moves = reads.flatMap(read => read.moves ?? []);
  const [[first, ...rest]] = entries;
  if (first && entries.length > 1 && entries.every(entry => `${entry}` === `${entries[0]}`)) {
    addLines(panel, labelOf([[[`${counted(entries.length)} \u00d7 ${first[0]}`, first[1]], ...rest]], moves));
  } else {
    addLines(panel, labelOf(entries, moves));
  }
}

// Every read of the whole diagram, with its two ends and its turn among the reader's.
function allReads(data, view) {
  const readers = data.whole.filter(part => !part.isBox);
  return readers.flatMap(reader =>
    reader[view].reads.map((read, turn) => ({ ...read, turn, reader, maker: data.whole[read.maker] })),
  );
}

// A read is listed under the neighbour at its `other` end, with its own term or with the value's whole gradient.
const asTerm = (read, other) => ({ ...read, other, lines: read.term ?? read.lines });
function asWhole(read) {
  const listed = { ...read, other: read.maker };
  return read.term ? { ...listed, lines: read.maker.sums[read.value], turn: 0 } : listed;
}

// A sum stands between its maker and that one's readers.
function readsAroundSum(data, sum, view) {
  const drawn = (sum.maker.copies ? data.folded : data.whole).flatMap(part => part[view].reads);
  const values = new Set(
    drawn.filter(read => sum.values.includes(read.value)).flatMap(read => read.copies ?? [read.value]),
  );
  const inside = new Set(sum.maker.isBox ? originalsOf(sum.maker) : []);
  const reads = allReads(data, view).filter(read => values.has(read.value) && !read.idle && !inside.has(read.reader));
  return {
    takes: reads.map(read => ({ ...asWhole(read), moves: [] })),
    gives: reads.map(read => asTerm(read, read.reader)),
    sums: [],
  };
}

// A run knows the gradient that a part gives only if no other adds to it.
function readsAround(data, part, view) {
  const own = new Set(originalsOf(part));
  const all = allReads(data, view);
  const shared = new Set(all.filter(read => read.term && !own.has(read.reader)).map(read => read.value));
  const crossing = all.filter(read => !part.isBox || own.has(read.maker) !== own.has(read.reader));
  const taken = crossing.filter(read => own.has(read.reader));
  const given = crossing.filter(read => own.has(read.maker));
  return {
    takes: taken.map(read => {
      const listed = shared.has(read.value) ? asTerm(read, read.maker) : asWhole(read);
      return part.isBox ? { ...listed, turn: 0 } : listed;
    }),
    gives: given.map(read => asTerm(read, read.reader)),
    sums: given.filter(read => read.term).map(read => ({ ...asWhole(read), moves: [] })),
  };
}

// Copies are named together. Other nodes may lie between them, so their number is given.
function namesOf(copies, view) {
  const names = copies.map(part => (part[view].card.role === "call" ? part.path : part[view].card.title));
  return names.length > 2 ? `${names[0]} \u2026 ${names.at(-1)} (${counted(names.length)} copies)` : names.join(", ");
}

// `onFollow` is given a part of the whole diagram. With `fold`, copies of a neighbour are listed together.
function describe(panel, data, { part, view }, fold, onFollow) {
  const addNeighbours = (heading, reads) => {
    const groups = new Map();
    for (const read of reads) entryOf(groups, (fold && read.other.folded) || read.other, () => []).push(read);
    addList(panel, heading, [...groups.values()], group => {
      const copies = [...new Set(group.map(read => read.other))].sort((a, b) => a.key - b.key);
      const link = element("a", "name", panel);
      addName(link, namesOf(copies, view));
      link.href = "#";
      link.onclick = event => {
        event.preventDefault();
        onFollow(copies[0]);
      };
      addValues(panel, group);
    });
  };
  const { card } = part[view];
  element("h2", "name", panel, card.title);
  // A sum's tooltip has the name of its maker's first copy, which need not be the one that it goes to.
  if (card.tooltip !== card.title && !part.maker?.repeated) addLines(panel, [[card.tooltip, "detail"]]);
  addWords(panel, card);
  let region = card.stripe.length ? part.around : undefined; // A stripe stands for the words of its region.
  while (region && !region[view].heading.chips.length) region = region.around;
  if (region) addWords(panel, { lines: [], chips: region[view].heading.chips });

  const { takes, gives, sums } = (part.maker ? readsAroundSum : readsAround)(data, part, view);
  addNeighbours(view === "forward" ? "Takes" : "Gives gradients to", takes);
  addNeighbours(view === "forward" ? "Gives" : "Takes gradients from", gives);
  if (part.isBox) {
    addNeighbours("Sum of all gradients at", sums); // Nodes in the box may add to it.
  } else if (sums.length) {
    element("h3", "", panel, "Sum of all gradients");
    addValues(panel, sums);
  }
  const heading = part.repeated ? "Parameters of the first copy" : "Parameters";
  addList(panel, heading, part.weights ?? [], key => addWeight(panel, data.weights[key], part));
}
