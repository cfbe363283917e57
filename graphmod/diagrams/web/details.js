// The panel about one part. Its neighbours are those of the whole diagram, whatever is folded or closed.

const MOST_LISTED = 300;

const blocksIn = part => part.isBox ? part.inner.flatMap(blocksIn) : [part];
// The blocks of the whole diagram that a part stands for.
const originalsOf = part => blocksIn(part).flatMap(block => block.copies ?? [block]);

function addList(panel, heading, entries, add) {
  if (entries.length) element("h3", "", panel, heading);
  entries.slice(0, MOST_LISTED).forEach(add);
  if (entries.length > MOST_LISTED) addLines(panel, [[`and ${counted(entries.length - MOST_LISTED)} more`, "detail"]]);
}

// A shared weight is called by its name within the part.
function weightLine(weight, part) {
  const name = weight.names.find(name => name.startsWith(`${part.path}.`)) ?? weight.names[0];
  const others = weight.names.filter(other => other !== name);
  const also = others.length ? `, also ${others[0]}${others.length > 1 ? ` and ${counted(others.length - 1)} more` : ""}` : "";
  return [`${name} ${weight.facts}${also}`, weight.tone];
}

// Each is a neighbour and a read: those that a part takes, and those that it gives.
function readsAround(data, part, view) {
  const takes = [], gives = [], own = new Set(originalsOf(part.maker ?? part));
  const all = data.whole.filter(each => !each.isBox).flatMap(reader => reader[view].reads.map(read => ({ maker: data.whole[read.maker], reader, read })));
  if (part.maker) {  // A sum stands between its maker and that one's readers.
    const parts = part.maker.copies ? data.folded : data.whole;
    const terms = parts.flatMap(each => each[view].reads).filter(read => read.term && part.values.includes(read.value));
    const values = new Set(terms.flatMap(read => read.copies ?? [read.value]));
    for (const { maker, reader, read } of all.filter(({ read }) => values.has(read.value) && !read.idle)) {
      if (part.maker.isBox && own.has(reader)) continue;
      takes.push([maker, { value: read.value, lines: maker.sums[read.value] ?? read.lines }]), gives.push([reader, read]);
    }
    return [takes, gives];
  }
  for (const { maker, reader, read } of all) {
    if (part.isBox && own.has(maker) && own.has(reader)) continue;
    if (own.has(reader)) takes.push([maker, read]);
    if (own.has(maker)) gives.push([reader, read]);
  }
  return [takes, gives];
}

// `onFollow` is given a part of the whole diagram. With `fold`, copies of a neighbour are named together.
function describe(panel, data, { part, view }, fold, onFollow) {
  const { card } = part[view];
  element("h2", "name", panel, card.title);
  if (card.tooltip !== card.title) addLines(panel, [[card.tooltip, "detail"]]);
  addWords(panel, card);
  const headings = view === "forward" ? ["Takes", "Gives"] : ["Gives gradients to", "Takes gradients from"];
  readsAround(data, part, view).forEach((pairs, side) => {
    const groups = new Map();
    for (const pair of pairs) entryOf(groups, fold ? pair[0].folded : pair[0], () => []).push(pair);
    addList(panel, headings[side], [...groups.values()], group => {
      const others = [...new Set(group.map(([other]) => other))].sort((a, b) => a.key - b.key);
      const names = [others[0], ...others.slice(1).slice(-1)].map(other => other[view].card.role === "call" ? other.path : other[view].card.title);
      const link = element("a", "name", panel, names.join(" \u2026 "));
      link.href = "#";
      link.onclick = event => { event.preventDefault(); onFollow(others[0]); };
      const values = new Map(group.map(([, read]) => [read.value, read.term ?? read.lines]));
      addLines(panel, labelOf([...values.values()], group.flatMap(([, read]) => read.moves ?? [])));
    });
  });
  addList(panel, part.repeated ? "Parameters of the first copy" : "Parameters", part.weights ?? [], key => addLines(panel, [weightLine(data.weights[key], part)]));
}
