// The controls: views, folding, pan and zoom, search and details.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent), stage = byId("stage"), frame = byId("window");
const state = { view: data.view, fold: data.fold && !!data.folded, selected: null, matches: [], turn: 0 };
const camera = { x: 0, y: 0, zoom: 1 }, LEAST_ZOOM = 0.02, READABLE_ZOOM = 0.75, MOST_ZOOM = 4;
let scenes = [];

// A part has the same key in both views, which therefore share what is closed and what is selected.
for (const pictures of [data.whole, data.folded].filter(Boolean)) {
  pictures.closed = new Set(pictures.forward.boxes.filter(box => box.closed).map(box => box.key));
  pictures.backward.cards.forEach((card, place) => { card.key ??= `sum ${place}`; });
}
const pictures = () => state.fold ? data.folded : data.whole;
const pathOf = part => part.path || part.title;
const partsOf = picture => [...picture.boxes, ...picture.cards];

function draw() {
  stage.replaceChildren();
  const views = { both: ["forward", "backward"], timeline: [] }[state.view] ?? [state.view], { closed } = pictures();
  scenes = views.map(view => new Scene(view, pictures()[view], stage, box => closed.has(box.key), select, toggle));
  if (!views.length) stage.append(new DOMParser().parseFromString(data.timeline, "image/svg+xml").documentElement);
  for (const button of document.querySelectorAll("[data-view]")) button.setAttribute("aria-pressed", button.dataset.view === state.view);
  byId("repeats").setAttribute("aria-pressed", state.fold);
  byId("open").disabled = byId("close").disabled = !views.length || !pictures().forward.boxes.length;
  byId("repeats").disabled = byId("search").disabled = byId("alarm").disabled = !views.length;
  highlight();
}

function itemOf(key) {
  for (const scene of scenes) for (const item of scene.shown.values()) if (item.part.key === key) return { scene, item };
}

// Change the diagram while one part stays where it is on the screen.
function redraw(key, change) {
  const where = () => itemOf(key)?.item.face.getBoundingClientRect(), before = where();
  change();
  draw();
  const after = where();
  if (before && after) move(before.left - after.left, before.top - after.top);
  else fit(READABLE_ZOOM);
}

function toggle(box) {
  const { closed } = pictures();
  redraw(box.key, () => closed.delete(box.key) || closed.add(box.key));
}

function move(x, y) {
  camera.x += x, camera.y += y;
  stage.style.transform = `translate(${camera.x}px, ${camera.y}px) scale(${camera.zoom})`;
}

function zoom(factor, x = frame.clientWidth / 2, y = frame.clientHeight / 2) {
  factor = Math.min(Math.max(camera.zoom * factor, LEAST_ZOOM), MOST_ZOOM) / camera.zoom;
  camera.zoom *= factor;
  move((camera.x - x) * (factor - 1), (camera.y - y) * (factor - 1));
}

// All of it, or its top if all would be smaller than `least`.
function fit(least) {
  const width = stage.offsetWidth, height = stage.offsetHeight;
  camera.zoom = Math.max(Math.min((frame.clientWidth - 40) / width, (frame.clientHeight - 40) / height, 1.25), least);
  camera.x = (frame.clientWidth - width * camera.zoom) / 2;
  camera.y = Math.max((frame.clientHeight - height * camera.zoom) / 2, 20);
  move(0, 0);
}

// Open the boxes around a part, select it, and bring it to the middle.
function reveal(part) {
  if (scenes[0].boxesAround(part).filter(box => pictures().closed.delete(box.key)).length) draw();
  select(part);
  zoom(Math.max(1, READABLE_ZOOM / camera.zoom));
  const own = itemOf(part.key).item.face.getBoundingClientRect(), all = frame.getBoundingClientRect();
  move((all.left + all.right - own.left - own.right) / 2, (all.top + all.bottom - own.top - own.bottom) / 2);
}

function select(part) {
  state.selected = part?.key ?? null;
  highlight();
}

function highlight() {
  const matches = new Set(state.matches.map(part => part.key));
  for (const scene of scenes) {
    for (const { element, part } of scene.shown.values()) {
      element.classList.toggle("selected", part.key === state.selected);
      element.classList.toggle("match", matches.has(part.key));
    }
    for (const edge of scene.edges) edge.wire.classList.toggle("near", [edge.maker, edge.reader].some(end => end.part.key === state.selected));
  }
  const found = itemOf(state.selected), panel = byId("details");
  panel.hidden = !found;
  panel.replaceChildren();
  if (found) describe(panel, found.scene, found.item);
}

function describe(panel, scene, item) {
  const card = item.part.card ?? item.part, within = end => end === item || (!!end && within(end.parent));
  element("h2", "name", panel, card.title);
  if (card.tooltip !== card.title) addLines(panel, [[card.tooltip, "detail"]]);
  addWords(panel, card);
  if (item.part.weights?.length) {
    element("h3", "", panel, "Parameters");
    addLines(panel, item.part.weights.map(text => [text, "plain"]));
  }
  const headings = scene.view === "forward" ? ["Takes", "Gives"] : ["Gives gradients to", "Takes gradients from"];
  [["reader", "maker"], ["maker", "reader"]].forEach(([own, other], side) => {
    const edges = scene.edges.filter(edge => within(edge[own]) && !within(edge[other]));
    if (edges.length) element("h3", "", panel, headings[side]);
    for (const edge of edges) {
      const { part } = edge[other], link = element("a", "name", panel, pathOf(part) || part.card.title);
      link.href = "#";
      link.onclick = event => { event.preventDefault(); reveal(part); };
      addLines(panel, edge.lines);
    }
  });
}

// Whole names come first. A name that only a hidden copy has unfolds the repeats.
function search() {
  const query = byId("search").value.trim().toLowerCase();
  const exact = part => [part.title, pathOf(part)].some(name => name.toLowerCase() === query);
  const like = part => [part.title, part.tooltip, ...part.lines.map(([text]) => text)].some(text => text.toLowerCase().includes(query));
  const among = each => query ? partsOf(each[scenes[0].view]).filter(part => part.role !== "sum" && like(part)).sort((a, b) => exact(b) - exact(a)) : [];
  const shown = among(pictures()), all = among(data.whole);
  if (state.fold && (all.some(exact) ? !shown.some(exact) : all.length && !shown.length)) state.fold = false, draw();
  state.matches = among(pictures());
  showMatch(0);
}

function showMatch(turn) {
  const { length } = state.matches;
  state.turn = (turn + length) % length;
  byId("found").value = length ? `${state.turn + 1} of ${length}` : byId("search").value.trim() && "no match";
  if (length) reveal(state.matches[state.turn]);
  else select(null);
}

function forgetSearch() {
  state.matches = [], byId("search").value = byId("found").value = "";
}

function showAlarm() {
  if (!partsOf(scenes[0].picture).some(isAlarmed)) state.view = state.view === "backward" ? "forward" : "backward", draw();
  const alarmed = partsOf(scenes[0].picture).filter(isAlarmed);
  if (scenes[0].view === "backward") alarmed.reverse();
  reveal(alarmed[(alarmed.findIndex(part => part.key === state.selected) + 1) % alarmed.length]);
}
const isAlarmed = part => part.flags.includes("alarmed");

for (const button of document.querySelectorAll("[data-view]")) {
  button.onclick = () => redraw(button.dataset.view === "both" ? null : state.selected, () => { state.view = button.dataset.view; });
}
byId("repeats").onclick = () => redraw(null, () => { state.fold = !state.fold, state.selected = null, forgetSearch(); });
byId("open").onclick = () => redraw(state.selected, () => { for (const part of scenes[0].shown.keys()) pictures().closed.delete(part.key); });
byId("close").onclick = () => redraw(null, () => { for (const box of pictures().forward.boxes) pictures().closed.add(box.key); });
byId("in").onclick = () => zoom(1.25);
byId("out").onclick = () => zoom(0.8);
byId("fit").onclick = () => fit(LEAST_ZOOM);
byId("alarm").onclick = showAlarm;
byId("search").oninput = search;
byId("search").onkeydown = event => { if (event.key === "Enter") showMatch(state.turn + (event.shiftKey ? -1 : 1)); };

frame.addEventListener("wheel", event => {
  event.preventDefault();
  const { left, top } = frame.getBoundingClientRect(), pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoom(Math.exp(-pixels * (event.ctrlKey ? 0.01 : 0.0015)), event.clientX - left, event.clientY - top);
}, { passive: false });

// The pointer is captured only once it has moved, so that a click still reaches what is under it.
let drag = null;
frame.onpointerdown = event => { drag = event.button ? null : { x: event.clientX, y: event.clientY, moved: false }; };
frame.onpointermove = event => {
  if (!drag || !event.buttons || !(drag.moved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 4)) return;
  frame.setPointerCapture(event.pointerId);
  move(event.clientX - drag.x, event.clientY - drag.y);
  drag.x = event.clientX, drag.y = event.clientY;
};
frame.onclick = event => { if (!drag?.moved && !event.target.closest(".card, .heading")) select(null); };

const KEYS = {
  ArrowLeft: () => move(60, 0), ArrowRight: () => move(-60, 0), ArrowUp: () => move(0, 60), ArrowDown: () => move(0, -60),
  "+": () => zoom(1.25), "-": () => zoom(0.8), "0": () => fit(LEAST_ZOOM), "/": () => byId("search").focus(),
  Escape: () => { forgetSearch(), select(null); },
};
document.onkeydown = event => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || (event.target === byId("search") && event.key !== "Escape")) return;
  event.preventDefault();
  KEYS[event.key]();
};

document.querySelector("[data-view=timeline]").hidden = !data.timeline;
byId("repeats").hidden = !data.folded;
byId("alarm").hidden = ![data.whole.forward, data.whole.backward].flatMap(partsOf).some(isAlarmed);
byId("legend").hidden = !data.legend.length;
byId("legend").append("Devices");
addChips(byId("legend"), data.legend);
byId("legend").append(data.note ?? "");
draw();
fit(READABLE_ZOOM);
