"""The HTML page: pictures as JSON, with the script in web/ that lays them out, so that boxes can open and close."""

import dataclasses
import html
import json
import re
from collections.abc import Hashable, Iterable
from importlib import resources
from typing import Any

from graphmod.diagrams import palette, rendering, timeline, wording
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import as_block, fit
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.markup import visible
from graphmod.diagrams.model import Block, Box, Diagram, Part, Port, Weight, makers_in, walk
from graphmod.diagrams.picture import Card, Chip, Line, Tone
from graphmod.diagrams.regions import with_regions
from graphmod.diagrams.repeats import fold_repeats
from graphmod.diagrams.views import View
from graphmod.planner.plan import Plan

_VERSION = 2
_SCRIPTS = ("layers.js", "edges.js", "scene.js", "camera.js", "search.js", "details.js", "page.js")
_MOST_LENGTH = 20_000  # Of edges, in rows. The page's layout is quicker than Graphviz's.


def to_html(diagram: Diagram, plan: Plan | None, view: str, fold: bool) -> str:
    """`view` and `fold` are what it shows first."""
    chart = timeline.to_sheet(plan, diagram.title).to_dot() if plan and plan.timeline else None
    data = {
        "format": "graphmod diagram",
        "version": _VERSION,
        "view": view,
        "fold": fold,
        **_contents(diagram),
        "timeline": chart and rendering.render(chart, "svg").decode(),
        "legend": list(map(_chip, wording.legend(diagram))),
        "note": wording.footnote(diagram),
    }
    tones = [f".{tone}{{color:{ink};background:{paper or 'none'}}}" for tone, (ink, paper) in palette.TONES.items()]
    colours = {"ink": palette.INK, "grey": palette.GREY, "faint": palette.FAINT, "rule": palette.RULE}
    colours |= {"blue": palette.BLUE, "red": palette.RED, "pink": palette.PINK, "font": palette.FONT, **palette.FLOW}
    slots = {
        "title": html.escape(visible(diagram.title or "graphmod")),
        "style": f":root{{{';'.join(f'--{key}:{value}' for key, value in colours.items())}}}\n{_file('page.css')}"
        + "\n".join(tones),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),  # No tag can begin or end in it.
        "script": "\n".join(map(_file, _SCRIPTS)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: slots[slot[1]], _file("page.html"))


def _file(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


class _Outline:
    """A diagram's parts in the order of `walk`, which is how the script refers to them.

    Any box can close, so each also has the card and the operands of a block. An operand has its words for each box
    around its maker where they differ. The script only picks those that apply, and adds up bytes.
    """

    def __init__(self, diagram: Diagram) -> None:
        diagram = fit(diagram, _MOST_LENGTH)
        self.diagram = diagram = dataclasses.replace(diagram, parts=with_regions(diagram.parts))
        self.parts = list(walk(diagram.parts))
        self.places = {part: place for place, part in enumerate(self.parts)}
        self.blocks: dict[Part, Block] = {}
        self._around: dict[Part, list[Box]] = {part: [] for part in diagram.parts}  # From the innermost out.
        for part in self.parts:
            if isinstance(part, Box):
                self.blocks[part] = as_block(part)
                self._around |= {inner: [part, *self._around[part]] for inner in part.parts}
            elif isinstance(part, Block):
                self.blocks[part] = part
        self._makers, self._views = makers_in(diagram.parts), (Forward(diagram), Backward(diagram))
        self._sums: dict[Part, dict[int, list[list[str]]]] = {part: {} for part in self.parts}

    def to_json(self) -> list[dict[str, Any]]:
        return [self._part(part) for part in self.parts]

    def _part(self, part: Part) -> dict[str, Any]:
        around, block = self._around[part], self.blocks[part]
        found: dict[str, Any] = {
            "box": self.places[around[0]] if around else None,
            "path": visible(part.path),
            "closed": isinstance(part, Box) and part.closed,
            "repeated": bool(block.copies),
            **({"names": visible(wording.all_names(block))} if block.copies else {}),
            "weights": [weight.key for weight in block.weights],
            "sums": self._sums[part],  # Its readers fill this in.
        }
        for view in self._views:
            side: dict[str, Any] = {"reads": [self._read(view, part, port) for port in block.operands]}
            found[view.name] = side
            if isinstance(part, Box):
                region = next((box.region for box in around if box.region), None)
                side |= {
                    "card": _card(view.card(block, region)),
                    "heading": _card(view.picture.boxes[view.boxes[part]]),
                }
            else:
                side |= {"card": _card(view.picture.cards[view.blocks[block]])}
        return found

    def _read(self, view: View, reader: Part, port: Port) -> dict[str, Any]:
        maker, block, backward = self._makers[port.value], self.blocks[reader], isinstance(view, Backward)
        boxes = [box for box in self._around[maker] if box is not reader and box not in self._around[reader]]
        lines = _lines(view.label(maker, block, port))
        others = {self.places[box]: _lines(view.label(self.blocks[box], block, port)) for box in boxes}
        moves = wording.returned(port.moves) if backward else port.moves
        found = {
            "value": port.value,
            "copies": port.copies,
            "maker": self.places[maker],
            "idle": backward and bool(port.blocked),
            "carried": port.carried,
            "moves": [[move.kind, move.nbytes] for move in moves],
            "lines": lines,
            "from": {place: each for place, each in others.items() if each != lines},
        }
        if isinstance(view, Backward) and port.value in view.sums and not port.blocked:
            found["term"] = _lines(view.term_label(block, port))
            for each in (maker, *boxes):
                if port.value not in self._sums[each]:
                    self._sums[each][port.value] = _lines(view.sum_label(self.blocks[each], port))
        return {key: value for key, value in found.items() if value or key in ("value", "maker", "lines", "term")}


def _identity(part: Part) -> Hashable:
    """The same for a part in the whole diagram and for its copy in the folded one. Paths alone may recur."""
    first = next(inner for inner in walk([part]) if isinstance(inner, Block))
    return isinstance(part, Box), part.path, first.made


def _contents(diagram: Diagram) -> dict[str, Any]:
    """Details, search and faults are about the whole diagram. Each part of the folded one lists those it stands for."""
    whole, folded, teams = _Outline(diagram), fold_repeats(diagram), dict[tuple[str, ...], int]()
    parts, shown = whole.to_json(), None
    for part, found in zip(whole.parts, parts, strict=True):
        found["team"] = teams.setdefault(_devices(diagram, part), len(teams))
    if folded is not diagram:
        outline, places = (
            _Outline(folded),
            {_identity(part): place for part, place in whole.places.items() if part.path},
        )
        for part, found in zip(outline.parts, shown := outline.to_json(), strict=True):
            found["copies"] = [places[key] for key in map(_identity, part.originals) if key in places]
    weights = {weight.key: weight for block in whole.blocks.values() for weight in block.weights}
    return {
        "whole": parts,
        "folded": shown,
        "teams": [list(map(visible, team)) for team in teams],
        "weights": {key: _weight(diagram, weight) for key, weight in weights.items()},
        "faults": [[whole.places[part], alarm.view, alarm.rank] for part in whole.parts for alarm in part.alarms],
    }


def _devices(diagram: Diagram, part: Part) -> tuple[str, ...]:
    """Where a block runs if that is known, and otherwise where its weights and measured results are."""
    if not isinstance(part, Block):
        return ()
    workers = [worker for placement in part.placements for worker in placement.workers]
    names = [name for worker in workers for name in (wording.worker_name(diagram, worker), diagram.devices[worker])]
    if not diagram.devices:
        measured = filter(None, (diagram.values[port.value].measurement for port in part.results))
        names += [*(weight.device for weight in part.weights), *(name for each in measured for name in each.devices)]
    return tuple(dict.fromkeys(names))


def _card(card: Card) -> dict[str, Any]:
    own, flags = dict(card.attributes), ("weighted", "idle", "spread", "stacked", "alarmed")
    striped = len(card.workers) > 1 and not card.chips
    return {
        "role": card.role,
        "title": visible(card.label),
        "tooltip": visible(card.tooltip),
        "lines": _lines(card.lines),
        "chips": [list(map(_chip, row)) for row in card.chips],
        "stripe": list(map(palette.worker_colour, card.workers[: len(palette.WORKERS)])) if striped else [],
        "flags": [flag for flag in flags if getattr(card, flag)],
        "fill": own.get("fillcolor", None if card.role == "box" else palette.fill_of(card)),
        "outline": own.get("color"),
        "ink": own.get("fontcolor"),
    }


def _lines(lines: Iterable[Line]) -> list[list[str]]:
    return [[visible(line.text), line.tone] for line in lines]


def _chip(chip: Chip) -> list[str]:
    return [visible(chip.text), palette.worker_colour(chip.worker)]


def _weight(diagram: Diagram, weight: Weight) -> dict[str, Any]:
    facts = ["not yet initialised" if weight.shape is None else wording.sizes(weight.shape)]
    if not diagram.devices or weight.device in diagram.devices:  # A plan may be for devices that are not here.
        facts.append(weight.device)
    if weight.frozen:
        facts.append("frozen")
    if weight.flaw:
        facts.append(f"holds {weight.flaw}")
    if norm := wording.norms([weight.grad]):
        facts.append(f"gradient {norm.text}")
    tone = Tone.FLAW if weight.flaw or (weight.grad and weight.grad.flaw) else Tone.PLAIN
    return {"names": list(map(visible, weight.paths or [weight.name])), "facts": ", ".join(facts), "tone": tone}
