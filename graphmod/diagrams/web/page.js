// The controls: views, folding, selection, search and keys.

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const stage = byId("stage");
const frame = byId("window");
const camera = new Camera(frame, stage);
const VIEWS = ["forward", "backward"];
const state = { view: data.view, fold: data.fold && !!data.folded, closed: new Set(), selected: null };
const searching = { query: "", matches: [], turn: 0, before: null };
let scenes = [];
let drawn = null;
let faults = [];

for (const parts of [data.whole, data.folded ?? []]) {
  parts.forEach((part, key) => {
    Object.assign(part, { key, around: parts[part.box], isBox: !!part.forward.heading, inner: [] });
    part.around?.inner.push(part);
    if (part.closed) state.closed.add(part);
    part.copies &&= part.copies.map(copy => Object.assign(data.whole[copy], { folded: part }));
  });
}
const parts = () => (state.fold ? data.folded : data.whole);
const shownViews = () => ({ both: VIEWS, timeline: [] })[state.view] ?? [state.view];

// A spot is a part and a view, as an item is. In another view or another folding, it is shown by its counterpart.
function itemAt(spot) {
  if (!spot) return undefined;
  const scene = scenes.find(scene => scene.view === spot.view) ?? scenes[0];
  const own = spot.part.maker ?? spot.part;
  const part = !!own.copies === state.fold ? spot.part : state.fold ? spot.part.folded : spot.part.copies?.[0];
  return scene?.shown.get(part?.key);
}

// The same, or else the closed box around it.
function nearest(spot) {
  return itemAt(spot) ?? (spot?.part.around && nearest({ part: spot.part.around, view: spot.view }));
}

function draw() {
  const wanted = [
    state.view,
    state.fold,
    ...parts()
      .filter(part => state.closed.has(part))
      .map(part => part.key),
  ].join();
  if (wanted === drawn) return;
  drawn = wanted;
  stage.replaceChildren();
  const views = shownViews();
  scenes = views.map(view => new Scene(view, parts(), state.closed, stage, select, toggle));
  Scene.finish(scenes);
  if (!views.length) stage.append(new DOMParser().parseFromString(data.timeline, "image/svg+xml").documentElement);
  for (const button of document.querySelectorAll("[data-view]"))
    button.setAttribute("aria-pressed", button.dataset.view === state.view);
  byId("repeats").setAttribute("aria-pressed", state.fold);
  byId("repeats").disabled = !views.length;
  byId("open").disabled = byId("close").disabled = !views.length || !parts().some(part => part.isBox);
}

// At a readable size, with the first card in sight, and the first view if both are too wide.
function showTop() {
  camera.fit(scenes.length ? READABLE_ZOOM : 0);
  if (!scenes.length) return;
  if (stage.offsetWidth * camera.scale > frame.clientWidth)
    camera.move(((stage.offsetWidth - scenes[0].element.offsetWidth) * camera.scale) / 2, 0);
  camera.keepInSight(stage.querySelector(".card"));
}

// Change the diagram while one spot stays where it is on the screen.
function redraw(spot, change) {
  const before = itemAt(spot)?.face.getBoundingClientRect();
  searching.before = null;
  change();
  draw();
  highlight();
  const item = nearest(spot);
  const after = item?.face.getBoundingClientRect();
  if (before && after) camera.move(before.left - after.left, before.top - after.top);
  else showTop();
  if (item && spot === state.selected) camera.keepInSight(item.face);
}

function toggle(item) {
  redraw(item, () => state.closed.delete(item.part) || state.closed.add(item.part));
  itemAt(item).toggle.focus({ preventScroll: true });
}

// Open whatever hides a spot, select it, and bring it to the middle. Only the first copy of a repeat is shown folded.
function reveal({ part, view }) {
  if (!shownViews().includes(view)) state.view = view;
  if (part.maker) state.fold = !!part.maker.copies;
  else if (part.copies) state.fold = true;
  else if (state.fold && part.folded?.copies[0] === part) part = part.folded;
  else state.fold = false;
  for (let box = (part.maker ?? part).around; box; box = box.around) state.closed.delete(box);
  draw();
  state.selected = { part, view };
  highlight();
  const item = itemAt(state.selected);
  if (item)
    camera.centre(camera.scaleFor(item.element) >= Math.max(camera.scale, READABLE_ZOOM) ? item.element : item.face);
  return item;
}

function select(spot) {
  state.selected = spot && { part: spot.part, view: spot.view };
  highlight();
  keepSelectedInSight();
}

// The details take their room from the diagram.
function keepSelectedInSight() {
  const item = itemAt(state.selected);
  if (item) camera.keepInSight(item.face);
}

function highlight() {
  const selected = itemAt(state.selected);
  const matches = new Set(searching.matches.map(itemAt));
  for (const scene of scenes) {
    for (const item of scene.shown.values()) {
      item.element.classList.toggle("selected", item === selected);
      item.element.classList.toggle("twin", item !== selected && item.part === selected?.part);
      item.element.classList.toggle("match", matches.has(item));
    }
    for (const { wire, label, lines, maker, reader } of scene.edges) {
      wire.classList.toggle("near", maker === selected || reader === selected);
      label?.face.classList.toggle(
        "sought",
        !!searching.query && lines.some(([text, tone]) => tone === "move" && plain(text).includes(searching.query)),
      );
    }
  }
  byId("details").hidden = !selected;
  byId("facts").replaceChildren();
  byId("facts").scrollTop = 0;
  if (selected) describe(byId("facts"), data, selected, state.fold, part => follow({ part, view: selected.view }));
}

function follow(spot) {
  searching.before = null;
  reveal(spot).face.focus({ preventScroll: true });
}

function dismiss() {
  const face = itemAt(state.selected)?.face;
  select(null);
  (face ?? frame).focus({ preventScroll: true });
}

// Each key starts again from what was shown before the search, so that a half-typed name leaves nothing open.
function search() {
  const { x, y, scale } = camera;
  const before = (searching.before ??= {
    view: state.view,
    fold: state.fold,
    closed: new Set(state.closed),
    shot: { x, y, scale },
  });
  Object.assign(state, { view: before.view, fold: before.fold, closed: new Set(before.closed) });
  Object.assign(camera, before.shot).move(0, 0);
  const query = (searching.query = plain(byId("search").value));
  const find = views => findMatches(data, query, views, state.fold);
  let matches = query ? find(shownViews()) : [];
  if (!matches.length) draw();
  if (query && !matches.length) matches = findShown(scenes, query);
  if (query && !matches.length) matches = find(VIEWS);
  if (!query) searching.before = null;
  searching.matches = matches;
  showMatch(0);
}

function showMatch(turn) {
  const { length } = searching.matches;
  searching.turn = length && (turn + length) % length;
  byId("found").value = length ? `${searching.turn + 1} of ${length}` : searching.query && "no match";
  if (length) reveal(searching.matches[searching.turn]);
  else select(null);
}

function forgetSearch() {
  Object.assign(searching, { query: "", matches: [], before: null });
  byId("search").value = byId("found").value = "";
}

// The cause comes first, in whichever view it is. Each further click goes to the next mark.
function showFault() {
  const selected = itemAt(state.selected);
  const turn = faults.findIndex(fault => fault.view === selected?.view && itemAt(fault) === selected);
  if (turn < 0) {
    const elsewhere = fault => !shownViews().includes(fault.view);
    const time = ({ part, view }) => (view === "forward" ? part.key - data.whole.length : data.whole.length - part.key);
    const all = data.faults.map(([key, view, rank]) => ({ part: data.whole[key], view, rank }));
    all.sort((a, b) => a.rank - b.rank || elsewhere(a) - elsewhere(b) || time(a) - time(b));
    faults = all.filter(
      (fault, at) => at === all.findIndex(({ part, view }) => part === fault.part && view === fault.view),
    );
  }
  searching.before = null;
  reveal(faults[(turn + 1) % faults.length]);
}

for (const button of document.querySelectorAll("[data-view]")) {
  button.onclick = () =>
    redraw(state.selected, () => {
      state.view = button.dataset.view;
    });
}
byId("repeats").onclick = () =>
  redraw(state.selected, () => {
    state.fold = !state.fold;
    forgetSearch();
  });
byId("open").onclick = () =>
  redraw(state.selected, () => {
    for (const { part } of scenes[0].shown.values()) state.closed.delete(part);
  });
byId("close").onclick = () =>
  redraw(null, () => {
    for (const part of parts()) if (part.isBox) state.closed.add(part);
  });
byId("in").onclick = () => camera.zoom(1.25);
byId("out").onclick = () => camera.zoom(0.8);
byId("fit").onclick = () => camera.fit();
byId("alarm").onclick = showFault;
byId("dismiss").onclick = dismiss;
byId("search").oninput = search;
byId("search").onkeydown = event => {
  if (event.key === "Enter" && !event.isComposing) showMatch(searching.turn + (event.shiftKey ? -1 : 1));
};
frame.onclick = event => {
  if (!camera.dragged && !event.target.closest(".card, .heading")) select(null);
};
stage.addEventListener("focusin", ({ target }) => {
  if (target.matches(":focus-visible")) camera.keepInSight(target.closest(".card, .heading") ?? target);
});
addEventListener("resize", keepSelectedInSight);

const KEYS = {
  ArrowLeft: () => camera.move(60, 0),
  ArrowRight: () => camera.move(-60, 0),
  ArrowUp: () => camera.move(0, 60),
  ArrowDown: () => camera.move(0, -60),
  "+": () => camera.zoom(1.25),
  "=": () => camera.zoom(1.25),
  "-": () => camera.zoom(0.8),
  0: () => camera.fit(),
  "/": () => {
    byId("search").focus();
    byId("search").select();
  },
  Escape: () => {
    forgetSearch();
    dismiss();
  },
};
document.onkeydown = event => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target === byId("search") && event.key !== "Escape") return;
  if (event.target.closest("#details") && event.key.startsWith("Arrow")) return;
  event.preventDefault();
  KEYS[event.key]();
};

document.querySelector("[data-view=timeline]").hidden = !data.timeline;
byId("repeats").hidden = !data.folded;
byId("alarm").hidden = !data.faults.length;
byId("legend").hidden = !data.legend.length;
byId("legend").append("Devices");
addChips(byId("legend"), data.legend);
byId("legend").append(data.note ?? "");
draw();
showTop();
