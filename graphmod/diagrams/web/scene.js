// One view as elements. Each open box is laid out alone, with a gate where an edge crosses its border.
// Users' words only ever become text nodes.

const MARGIN = 14;
const TIP = 9;
const LOOP = 26;

function element(tag, classes, parent, text) {
  const made = document.createElement(tag);
  if (classes) made.className = classes;
  if (text !== undefined) made.textContent = text;
  parent?.append(made);
  return made;
}

function addLines(parent, lines) {
  for (const [text, tone] of lines) element("div", `line ${tone}`, parent, text);
}

function addChips(parent, chips) {
  for (const [text, colour] of chips) element("span", "chip", parent, text).style.backgroundColor = colour;
}

function addWords(parent, card) {
  addLines(parent, card.lines);
  for (const row of card.chips) addChips(element("div", "chips", parent), row);
}

const chainOf = item => (item ? [item, ...chainOf(item.parent)] : []);

function paint(made, card) {
  made.classList.add(card.role, ...card.flags);
  Object.assign(made.style, {
    backgroundColor: card.fill ?? "",
    borderColor: card.outline ?? "",
    color: card.ink ?? "",
  });
}

// A box's items and the gates in its border, for `layOut`.
function graphOf(box) {
  for (const item of box.items) {
    item.ownWidth = item.width;
    for (const loop of item.loops ?? []) item.width += LOOP + 6 + (loop.label?.width ?? 0);
  }
  const at = (item, edge, side) => (item.items ? item.gates[side].get(edge) : item.loops && item.ownWidth / 2);
  for (const link of box.links) {
    link.upperAt = at(link.upper, link.edge, "bottom");
    link.lowerAt = at(link.lower, link.edge, "top");
  }
  const tops = box.links.filter(link => link.upper.gate);
  const bottoms = box.links.filter(link => link.lower.gate);
  const nodes = [...tops.map(link => link.upper), ...box.items, ...bottoms.map(link => link.lower)];
  return { box, nodes, links: box.links, tops, bottoms };
}

// One box in each view, from the inside out. Until then, a box has the size of its heading.
function arrange(boxes) {
  const inner = boxes.map(box => box.items.filter(item => item.items));
  inner[0].forEach((_, place) => arrange(inner.map(items => items[place])));
  const graphs = boxes.map(graphOf);
  const sizes = layOut(graphs);
  const above = Math.max(
    ...graphs.map(({ box, tops }) => (tops.length ? Math.max(box.height - ROW_GAP, MARGIN) : box.height + MARGIN)),
  );
  const below = graphs.every(graph => graph.bottoms.length) ? 0 : MARGIN;
  graphs.forEach(({ box, tops, bottoms }, place) => {
    const size = sizes[place];
    if (!box.parent) return Object.assign(box, size, { insetX: 0, insetY: 0 });
    // The heading is on the left of the edges that enter.
    const first = tops.reduce((least, link) => Math.min(least, link.points[0][0]), size.width);
    box.insetX = MARGIN + Math.max(0, box.width + 8 - first);
    box.insetY = above;
    box.width = box.insetX + size.width + MARGIN;
    box.height = above + size.height + below;
    const gates = (links, end) => new Map(links.map(link => [link.edge, box.insetX + link.points.at(end)[0]]));
    box.gates = { top: gates(tops, 0), bottom: gates(bottoms, -1) };
  });
}

// `parts` are those of the page's data, and `closed` holds some of them. `onSelect` and `onToggle` are given an item.
class Scene {
  constructor(view, parts, closed, parent, onSelect, onToggle) {
    Object.assign(this, { view, onSelect, onToggle, shown: new Map() });
    this.element = element("div", `scene ${view}`, parent);
    this.root = { items: [], links: [] };
    const items = new Map(); // What shows each part: itself, or the outermost closed box around it.
    for (const part of parts) {
      const around = items.get(part.around) ?? this.root;
      items.set(part, around.items ? this.addItem(part, around, part.isBox && !closed.has(part)) : around);
    }
    const cards = [...this.shown.values()].filter(item => !item.items);
    const makerOf = read => items.get(parts[read.maker]);
    const sums = view === "backward" ? this.addSums(findSums(cards, makerOf)) : new Map();
    this.edges = findEdges(view, cards, makerOf, sums);
    for (const edge of this.edges) {
      if (edge.lines.length) addLines((edge.label = { face: element("div", "label", this.element) }).face, edge.lines);
      if (edge.maker === edge.reader) (edge.maker.loops ??= []).push(edge);
      else this.cut(edge);
    }
    this.wires = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.element.append(this.wires);
    for (const each of [...this.shown.values(), ...this.edges.map(edge => edge.label)]) {
      if (each?.face) Object.assign(each, { width: each.face.offsetWidth, height: each.face.offsetHeight });
    }
  }

  addItem(part, parent, open) {
    const card = open ? part[this.view].heading : part[this.view].card;
    const item = { part, key: part.key, parent, view: this.view, turn: this.shown.size, pinned: card.role === "input" };
    item.element = element("div", open ? "" : "card", this.element);
    item.face = open ? element("div", "heading", item.element) : item.element;
    paint(item.element, card);
    element("div", "name", item.face, card.title);
    addWords(item.face, card);
    if (card.stripe.length) {
      const stripe = element("div", "stripe", item.face);
      for (const colour of card.stripe) element("span", "", stripe).style.backgroundColor = colour;
    }
    Object.assign(item.face, { title: card.tooltip, tabIndex: 0, onclick: () => this.onSelect(item) });
    item.face.onkeydown = event => {
      if (event.target === item.face && (event.key === "Enter" || event.key === " ")) {
        event.preventDefault();
        this.onSelect(item);
      }
    };
    if (part.isBox) {
      item.element.classList.add("foldable");
      item.toggle = element("button", "toggle", item.face, open ? "\u2212" : "+");
      item.toggle.setAttribute("aria-label", `${open ? "Close" : "Open"} ${nameOf(part)}`);
      item.toggle.onclick = event => {
        event.stopPropagation();
        this.onToggle(item);
      };
    }
    if (open) Object.assign(item, { items: [], links: [] });
    parent.items.push(item);
    this.shown.set(part.key, item);
    return item;
  }

  // Returns the item of each value's sum. It sits in the innermost box that holds all its readers, or its maker
  // and any reader.
  addSums(sums) {
    const found = new Map();
    const seats = new Set();
    const last = item => (item.items ? last(item.items.findLast(inner => !inner.part.values)) : item.turn);
    const common = items =>
      items.map(item => chainOf(item.parent)).reduce((all, each) => all.filter(box => each.includes(box)));
    for (const { maker, values, readers, words } of sums) {
      const choices = [common(readers), ...readers.map(reader => common([maker, reader]))];
      const seat = choices.reduce((best, each) => (each.length > best.length ? each : best))[0];
      const card = { role: "sum", title: "\u03a3", tooltip: words, lines: [], chips: [], stripe: [], flags: [] };
      const item = this.addItem(
        { key: `sum ${values[0]}`, maker: maker.part, values, backward: { card } },
        seat,
        false,
      );
      item.turn = last(chainOf(maker).find(each => each.parent === seat) ?? maker) + 0.5;
      seats.add(seat);
      for (const value of values) found.set(value, item);
    }
    for (const seat of seats) seat.items.sort((a, b) => last(a) - last(b));
    return found;
  }

  // Give each box its piece of an edge.
  cut(edge) {
    let up = chainOf(edge.maker);
    let down = chainOf(edge.reader);
    while (up.at(-2) === down.at(-2)) {
      up.pop();
      down.pop();
    }
    const siblings = up.at(-1).items;
    edge.down = siblings.indexOf(up.at(-2)) < siblings.indexOf(down.at(-2));
    if (!edge.down) [up, down] = [down, up];
    const add = (box, upper, lower, label) => {
      const link = { edge, box, upper, lower, label };
      box.links.push(link);
      edge.pieces.push(link);
    };
    const gate = side => ({
      gate: side,
      width: Math.min(edge.label?.face.textContent.length * 5 || 0, 130),
      height: 0,
    });
    for (let k = 1; k < up.length - 1; k++) add(up[k], up[k - 1], gate("bottom"));
    add(up.at(-1), up.at(-2), down.at(-2), edge.label);
    for (let k = down.length - 2; k > 0; k--) add(down[k], gate("top"), down[k - 1]);
  }

  // Lays scenes out together, so that a part is at the same height in each, and draws their edges.
  static finish(scenes) {
    if (scenes.length) arrange(scenes.map(scene => scene.root));
    for (const scene of scenes) {
      Object.assign(scene.element.style, { width: `${scene.root.width}px`, height: `${scene.root.height}px` });
      scene.place(scene.root, 0, 0);
      for (const edge of scene.edges) scene.drawEdge(edge);
    }
  }

  place(box, left, top) {
    box.origin = [left + box.insetX, top + box.insetY];
    for (const item of box.items) {
      item.corner = [box.origin[0] + item.x, box.origin[1] + item.y];
      Object.assign(item.element.style, { left: `${item.corner[0]}px`, top: `${item.corner[1]}px` });
      if (item.items) {
        Object.assign(item.element.style, { width: `${item.width}px`, height: `${item.height}px` });
        Object.assign(item.face.style, { left: "8px", top: "7px" });
        this.place(item, ...item.corner);
      }
    }
  }

  drawEdge(edge) {
    const backward = this.view === "backward";
    const show = (x, y) => Object.assign(edge.label.face.style, { left: `${x}px`, top: `${y}px` });
    let path, tip, way;
    if (edge.maker === edge.reader) {
      const item = edge.maker;
      const x = item.corner[0] + item.ownWidth;
      const y = item.corner[1] + item.height / 2;
      const turn = backward ? -12 : 12;
      path = `M${x},${y + turn} c${LOOP * 1.3},0 ${LOOP * 1.3},${-2 * turn} ${TIP - 1},${-2 * turn}`;
      tip = [x, y - turn];
      way = [-1, 0];
      if (edge.label) show(x + LOOP + 8, y - edge.label.height / 2);
    } else {
      const points = edge.pieces.flatMap(({ box, points }) =>
        points.map(([x, y]) => [x + box.origin[0], y + box.origin[1]]),
      );
      if (edge.down === backward) points.reverse();
      tip = points.at(-1);
      way = [0, edge.down === backward ? -1 : 1];
      const short = tip[1] - way[1] * (edge.idle ? 2 : TIP - 1);
      const stop = way[1] > 0 ? Math.min : Math.max;
      path = points
        .map(([x, y]) => [x, stop(y, short)])
        .map(([x, y], k, all) => {
          if (!k) return `M${x},${y}`;
          const [a, b] = all[k - 1];
          return `C${a},${(b + y) / 2} ${x},${(b + y) / 2} ${x},${y}`;
        })
        .join(" ");
      const origin = edge.pieces.find(link => link.label)?.box.origin;
      if (origin) show(origin[0] + edge.label.x, origin[1] + edge.label.y);
    }
    const corner = (back, side) => [tip[0] - way[0] * back + way[1] * side, tip[1] - way[1] * back + way[0] * side];
    const head = edge.idle
      ? [corner(1, 6), corner(3, 6), corner(3, -6), corner(1, -6)]
      : [tip, corner(TIP, 4), corner(TIP, -4)];
    const heavy = edge.lines.some(([, tone]) => tone === "move");
    const flawed = edge.lines.some(([, tone]) => tone === "flaw");
    const colour = `var(--${edge.idle ? "faint" : flawed ? "red" : edge.carried ? "blue" : "flow"})`;
    edge.wire = this.addPath({
      d: path,
      style: `stroke:${colour}`,
      class: `wire${edge.idle ? " idle" : ""}${heavy ? " heavy" : ""}`,
    });
    this.addPath({ d: `M${head.join(" L")} Z`, style: `fill:${colour}` });
  }

  addPath(attributes) {
    const path = this.wires.appendChild(document.createElementNS(this.wires.namespaceURI, "path"));
    for (const [key, value] of Object.entries(attributes)) path.setAttribute(key, value);
    return path;
  }
}
