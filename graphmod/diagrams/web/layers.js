// A layered layout of one flat graph. It knows sizes, and nothing of the page.

const GAP = 22;
const ROW_GAP = 16;
const SWEEPS = 8;

// Each graph has `nodes` and `links`. Nodes have a width and a height, come after all that lead to them, and may have a
// `gate` of "top" or "bottom". Links have an upper and a lower node, may have a `label` with a size, and may fix
// `upperAt` or `lowerAt`, a distance from that node's left. Nodes of different graphs that have one `key` get one row,
// and the last graph has every key. Sets each node's and label's x and y and each link's `points`, and returns the sizes.
function layOut(graphs) {
  const count = assignRows(graphs);
  const grids = graphs.map(({ nodes, links }) => fillRows(nodes, links, count));
  const widths = grids.map(rows => {
    orderRows(rows);
    placeAcross(rows);
    const left = rows.reduce((least, row) => (row.length ? Math.min(least, row[0].x) : least), Infinity);
    for (const cell of rows.flat()) cell.x -= left;
    return rows.flat().reduce((most, cell) => Math.max(most, cell.x + cell.width), 0);
  });
  let height = 0;
  for (let number = 0; number < count; number++) {
    const row = grids.flatMap(rows => rows[number]);
    const tallest = row.reduce((most, cell) => Math.max(most, cell.height), 0);
    for (const cell of row)
      Object.assign(cell, { y: height + (tallest - cell.height) / 2, top: height, bottom: height + tallest });
    // Links that go far sideways get more room to bend in.
    const reach = row
      .flatMap(cell => cell.downs)
      .reduce((most, { ups, downs }) => Math.max(most, Math.abs(ups.cell.x + ups.at - downs.cell.x - downs.at)), 0);
    if (row.length) height += tallest + ROW_GAP + Math.min(reach / 7, 40);
  }
  for (const { nodes, links } of graphs) {
    for (const node of nodes) for (const side of ["ups", "downs"]) spreadEnds(node, side);
    for (const link of links) trace(link);
  }
  return widths.map(width => ({ width, height: height - ROW_GAP }));
}

// Nodes take the even rows, and those with one key share a `level`. Returns the number of rows.
function assignRows(graphs) {
  const levels = new Map();
  for (const node of graphs.flatMap(graph => graph.nodes).reverse()) {
    const { key = node, gate, pinned } = node;
    if (!levels.has(key)) levels.set(key, { row: gate === "top" ? 0 : 2, gate, pinned, ins: [], outs: [] });
    node.level = levels.get(key);
  }
  for (const { upper, lower } of graphs.flatMap(graph => graph.links)) {
    upper.level.outs.push(lower.level);
    lower.level.ins.push(upper.level);
  }
  const upwards = [...levels.values()];
  let last = 0;
  for (const level of [...upwards].reverse()) {
    for (const upper of level.ins) level.row = Math.max(level.row, upper.row + 2);
    if (!level.gate) last = Math.max(last, level.row);
  }
  for (const level of upwards) if (level.gate === "bottom") level.row = last + 2;
  for (const level of upwards) {
    if (!level.gate && !level.pinned && level.outs.length > level.ins.length) {
      level.row = level.outs.reduce((least, lower) => Math.min(least, lower.row - 2), Infinity);
    }
  }
  return last + 3;
}

// A link has a cell in each row that it passes, and its label is in the first of them.
function fillRows(nodes, links, count) {
  for (const node of nodes) Object.assign(node, { row: node.level.row, ups: [], downs: [] });
  const rows = Array.from({ length: count }, () => []);
  for (const node of nodes) rows[node.row].push(node);
  for (const link of links) {
    link.hops = [];
    let above = link.upper;
    let aboveAt = link.upperAt ?? above.width / 2;
    for (let row = link.upper.row + 1; row <= link.lower.row; row++) {
      let cell = link.lower;
      let at = link.lowerAt ?? cell.width / 2;
      if (row < link.lower.row) {
        const label = above === link.upper && link.label;
        cell = {
          width: label ? label.width + 6 : 0,
          height: label ? label.height : 0,
          ups: [],
          downs: [],
          passing: true,
        };
        at = 0;
        rows[row].push(cell);
      }
      const hop = { ups: { cell: above, at: aboveAt }, downs: { cell, at } };
      hop.ups.free = above === link.upper && link.upperAt === undefined;
      hop.downs.free = cell === link.lower && link.lowerAt === undefined;
      above.downs.push(hop);
      cell.ups.push(hop);
      link.hops.push(hop);
      above = cell;
      aboveAt = at;
    }
  }
  return rows;
}

const OTHER = { ups: "downs", downs: "ups" };

// Down by the neighbours above, and up by those below, in turn. It begins and ends going down.
function sweep(rows, visit) {
  for (let turn = 0; turn <= SWEEPS; turn++) {
    for (const row of turn % 2 ? [...rows].reverse() : rows) visit(row, turn % 2 ? "downs" : "ups");
  }
}

function orderRows(rows) {
  const number = row =>
    row.forEach((cell, place) => {
      cell.place = place;
    });
  rows.forEach(number);
  sweep(rows, (row, side) => {
    const linked = row.filter(cell => cell[side].length);
    const place = end => end.cell.place + end.at / (end.cell.width + 1) / 2;
    for (const cell of linked)
      cell.pull = cell[side].reduce((sum, hop) => sum + place(hop[side]), 0) / cell[side].length;
    // Cells that tie are sorted by their other neighbours.
    const beyond = cell => (cell[OTHER[side]].length ? place(cell[OTHER[side]][0][OTHER[side]]) : 0);
    linked.sort((a, b) => a.pull - b.pull || beyond(a) - beyond(b));
    let next = 0;
    row.forEach((cell, at) => {
      if (cell[side].length) row[at] = linked[next++];
    });
    number(row);
  });
}

// Each cell wants to line up with its neighbours. Cells that would overlap are pooled, and move as one.
function placeAcross(rows) {
  for (const row of rows) {
    let x = 0;
    for (const cell of row) {
      cell.x = cell.start = x;
      x += cell.width + GAP;
    }
  }
  sweep(rows, (row, side) => {
    const pools = [];
    for (const cell of row) {
      const wishes = cell[side].map(hop => hop[side].cell.x + hop[side].at - hop[OTHER[side]].at).sort((a, b) => a - b);
      const wish = wishes.length ? (wishes[(wishes.length - 1) >> 1] + wishes[wishes.length >> 1]) / 2 : cell.x;
      const weight = !wishes.length ? 0.01 : cell.passing && cell[side][0][side].cell.passing ? 4 : 1;
      const pool = { weight, sum: (wish - cell.start) * weight, count: 1 };
      while (pools.length && pools.at(-1).sum / pools.at(-1).weight > pool.sum / pool.weight) {
        const before = pools.pop();
        pool.weight += before.weight;
        pool.sum += before.sum;
        pool.count += before.count;
      }
      pools.push(pool);
    }
    let next = 0;
    for (const pool of pools)
      for (let k = 0; k < pool.count; k++, next++) row[next].x = row[next].start + pool.sum / pool.weight;
  });
}

// Links that share a side of a node leave it side by side, in the order of where they go.
function spreadEnds(node, side) {
  const hops = node[side].filter(hop => hop[OTHER[side]].free).sort((a, b) => a[side].cell.x - b[side].cell.x);
  const step = Math.min(26, Math.max(node.width - 22, 0) / Math.max(hops.length - 1, 1));
  hops.forEach((hop, place) => {
    hop[OTHER[side]].at = node.width / 2 + (place - (hops.length - 1) / 2) * step;
  });
}

// A link runs straight through each row, and bends only between them.
function trace(link) {
  const first = link.hops[0];
  const last = link.hops.at(-1);
  link.points = [[link.upper.x + first.ups.at, link.upper.y + link.upper.height]];
  for (const { ups, downs } of link.hops)
    link.points.push([ups.cell.x + ups.at, ups.cell.bottom], [downs.cell.x + downs.at, downs.cell.top]);
  link.points.push([link.lower.x + last.downs.at, link.lower.y]);
  if (link.label) Object.assign(link.label, { x: first.downs.cell.x + 6, y: first.downs.cell.y });
}
