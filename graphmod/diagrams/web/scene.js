// One view as elements. Each open box is laid out alone, with a gate where an edge crosses its border.
// Users' words only ever become text nodes.

const MARGIN = 14, MOST_LINES = 6, TIP = 9, LOOP = 26;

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

function paint(made, card) {
  made.classList.add(card.role, ...card.flags);
  Object.assign(made.style, { backgroundColor: card.fill ?? "", borderColor: card.outline ?? "", color: card.ink ?? "" });
}

// `onSelect` and `onToggle` are given a card or box of the picture.
class Scene {
  constructor(view, picture, parent, isClosed, onSelect, onToggle) {
    Object.assign(this, { view, picture, isClosed, onSelect, onToggle, shown: new Map() });
    this.element = element("div", `scene ${view}`, parent);
    this.root = { items: [], links: [] };
    this.edges = this.connect(picture.cards.map((card, order) => this.itemFor(card, order)));
    this.wires = document.createElementNS("http://www.w3.org/2000/svg", "svg");
    this.element.append(this.wires);
    for (const each of [...this.shown.values(), ...this.edges.map(edge => edge.label)]) {
      if (each?.face) each.width = each.face.offsetWidth, each.height = each.face.offsetHeight;
    }
    this.arrange(this.root);
    this.place(this.root, 0, 0);
    for (const edge of this.edges) this.drawEdge(edge);
  }

  // From the outermost inwards.
  boxesAround(part) {
    return part.box === null ? [] : [...this.boxesAround(this.picture.boxes[part.box]), this.picture.boxes[part.box]];
  }

  // What shows a card: itself, or the outermost closed box around it.
  itemFor(card, order) {
    let item = this.root;
    for (const part of [...this.boxesAround(card), card]) {
      item = this.shown.get(part) ?? this.addItem(part, item, order);
      if (!item.items) break;
    }
    return item;
  }

  addItem(part, parent, order) {
    const item = { part, parent, order, pinned: part.role === "input" }, isBox = part.role === "box";
    const open = isBox && !this.isClosed(part), card = isBox && !open ? part.card : part;
    item.element = element("div", open ? "" : "card", this.element);
    item.face = open ? element("div", "heading", item.element) : item.element;
    paint(item.element, card);
    element("div", "name", item.face, card.title);
    addWords(item.face, card);
    if (card.stripe.length) {
      const stripe = element("div", "stripe", item.face);
      for (const colour of card.stripe) element("span", "", stripe).style.backgroundColor = colour;
    }
    item.face.title = card.tooltip;
    item.face.onclick = () => this.onSelect(part);
    if (isBox) {
      item.element.classList.add("foldable");
      const toggle = element("button", "toggle", item.face, open ? "\u2212" : "+");
      toggle.setAttribute("aria-label", open ? "Close" : "Open");
      toggle.onclick = event => { event.stopPropagation(); this.onToggle(part); };
    }
    if (open) item.items = [], item.links = [];
    parent.items.push(item);
    this.shown.set(part, item);
    return item;
  }

  // Arrows that have come to have the same ends are drawn as one.
  connect(items) {
    const edges = new Map();
    for (const arrow of this.picture.arrows) {
      const maker = items[arrow.maker], reader = items[arrow.reader];
      if (maker === reader && maker.part.role === "box") continue;
      const key = [maker.order, reader.order, arrow.idle, arrow.carried].join();
      if (!edges.has(key)) edges.set(key, { ...arrow, maker, reader, labels: new Map(), pieces: [] });
      const inside = reader.part.role === "box";  // A place among the arguments of a hidden reader says nothing.
      const lines = arrow.lines.map(([text, tone]) => [inside && tone === "plain" ? text.replace(/^.*: /, "") : text, tone]);
      edges.get(key).labels.set(JSON.stringify(lines), lines);
    }
    for (const edge of edges.values()) {
      edge.lines = [...edge.labels.values()].flat();
      if (edge.lines.length) {
        const cut = edge.labels.size > 1 && edge.lines.length > MOST_LINES;
        edge.label = { face: element("div", "label", this.element) };
        addLines(edge.label.face, cut ? [...edge.lines.slice(0, MOST_LINES - 1), ["\u2026", "detail"]] : edge.lines);
      }
      if (edge.maker === edge.reader) (edge.maker.loops ??= []).push(edge);
      else this.cut(edge);
    }
    return [...edges.values()];
  }

  // Give each box its piece of an edge.
  cut(edge) {
    const chain = item => item ? [item, ...chain(item.parent)] : [];
    edge.down = edge.maker.order < edge.reader.order;
    const up = chain(edge.down ? edge.maker : edge.reader), down = chain(edge.down ? edge.reader : edge.maker);
    while (up.at(-2) === down.at(-2)) up.pop(), down.pop();
    const add = (box, upper, lower, label) => {
      const link = { edge, box, upper, lower, label };
      box.links.push(link), edge.pieces.push(link);
    };
    const gate = side => ({ gate: side, width: Math.min(edge.label?.face.textContent.length * 5 || 0, 130), height: 0 });
    for (let k = 1; k < up.length - 1; k++) add(up[k], up[k - 1], gate("bottom"));
    add(up.at(-1), up.at(-2), down.at(-2), edge.label);
    for (let k = down.length - 2; k > 0; k--) add(down[k], gate("top"), down[k - 1]);
  }

  // From the inside out. Until then, a box has the size of its heading.
  arrange(box) {
    for (const item of box.items) {
      if (item.items) this.arrange(item);
      item.ownWidth = item.width;
      for (const loop of item.loops ?? []) item.width += LOOP + 6 + (loop.label?.width ?? 0);
    }
    const at = (item, edge, side) => item.items ? item.gates[side].get(edge) : item.loops && item.ownWidth / 2;
    for (const link of box.links) link.upperAt = at(link.upper, link.edge, "bottom"), link.lowerAt = at(link.lower, link.edge, "top");
    const tops = box.links.filter(link => link.upper.gate), bottoms = box.links.filter(link => link.lower.gate);
    const size = layOut([...tops.map(link => link.upper), ...box.items, ...bottoms.map(link => link.lower)], box.links);
    if (box === this.root) {
      Object.assign(box, { insetX: 0, insetY: 0 });
      Object.assign(this.element.style, { width: `${size.width}px`, height: `${size.height}px` });
      return;
    }
    // The heading is on the left of the edges that enter.
    const first = tops.reduce((least, link) => Math.min(least, link.points[0][0]), size.width);
    box.insetX = MARGIN + Math.max(0, box.width + 8 - first);
    box.insetY = tops.length ? Math.max(box.height - ROW_GAP, MARGIN) : box.height + MARGIN;
    box.width = box.insetX + size.width + MARGIN;
    box.height = box.insetY + size.height + (bottoms.length ? 0 : MARGIN);
    const gates = (links, end) => new Map(links.map(link => [link.edge, box.insetX + link.points.at(end)[0]]));
    box.gates = { top: gates(tops, 0), bottom: gates(bottoms, -1) };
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
    const backward = this.view === "backward", show = (x, y) => Object.assign(edge.label.face.style, { left: `${x}px`, top: `${y}px` });
    let path, tip, way;
    if (edge.maker === edge.reader) {
      const item = edge.maker, x = item.corner[0] + item.ownWidth, y = item.corner[1] + item.height / 2, turn = backward ? -12 : 12;
      path = `M${x},${y + turn} c${LOOP * 1.3},0 ${LOOP * 1.3},${-2 * turn} ${TIP - 1},${-2 * turn}`;
      tip = [x, y - turn], way = [-1, 0];
      if (edge.label) show(x + LOOP + 8, y - edge.label.height / 2);
    } else {
      const points = edge.pieces.flatMap(({ box, points }) => points.map(([x, y]) => [x + box.origin[0], y + box.origin[1]]));
      if (edge.down === backward) points.reverse();
      tip = points.at(-1), way = [0, edge.down === backward ? -1 : 1];
      const short = tip[1] - way[1] * (edge.idle ? 2 : TIP - 1), stop = way[1] > 0 ? Math.min : Math.max;
      path = points.map(([x, y]) => [x, stop(y, short)]).map(([x, y], k, all) => {
        if (!k) return `M${x},${y}`;
        const [a, b] = all[k - 1];
        return `C${a},${(b + y) / 2} ${x},${(b + y) / 2} ${x},${y}`;
      }).join(" ");
      const origin = edge.pieces.find(link => link.label)?.box.origin;
      if (origin) show(origin[0] + edge.label.x, origin[1] + edge.label.y);
    }
    const corner = (back, side) => [tip[0] - way[0] * back + way[1] * side, tip[1] - way[1] * back + way[0] * side];
    const head = edge.idle ? [corner(1, 6), corner(3, 6), corner(3, -6), corner(1, -6)] : [tip, corner(TIP, 4), corner(TIP, -4)];
    const heavy = edge.lines.some(([, tone]) => tone === "move");
    edge.wire = this.addPath({ d: path, stroke: edge.colour, class: `wire${edge.idle ? " idle" : ""}${heavy ? " heavy" : ""}` });
    this.addPath({ d: `M${head.join(" L")} Z`, fill: edge.colour });
  }

  addPath(attributes) {
    const path = this.wires.appendChild(document.createElementNS(this.wires.namespaceURI, "path"));
    for (const [key, value] of Object.entries(attributes)) path.setAttribute(key, value);
    return path;
  }
}

