"""The HTML page: pictures as JSON, with the script in web/ that lays them out, so that boxes can open and close."""

import dataclasses
import html
import json
import re
from importlib import resources
from typing import Any

from graphmod.diagrams import palette, rendering, timeline, wording
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import as_block, fit
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.markup import visible
from graphmod.diagrams.model import Block, Diagram, Part
from graphmod.diagrams.picture import Card, Chip, Line
from graphmod.diagrams.regions import with_regions
from graphmod.diagrams.repeats import fold_repeats
from graphmod.diagrams.views import View
from graphmod.planner.plan import Plan

_VERSION = 1
_MOST_LENGTH = 20_000  # Of edges, in rows. The page's layout is quicker than Graphviz's.
_MOST_WEIGHTS = 50  # In a node's details.


def to_html(diagram: Diagram, plan: Plan | None, view: str, fold: bool) -> str:
    """`view` and `fold` are what it shows first."""
    folded = fold_repeats(diagram)
    chart = timeline.to_sheet(plan, diagram.title).to_dot() if plan and plan.timeline else None
    data = {
        "format": "graphmod diagram",
        "version": _VERSION,
        "view": view,
        "fold": fold,
        "whole": _scenes(diagram),
        "folded": None if folded is diagram else _scenes(folded),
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
        "script": _file("layers.js") + _file("scene.js") + _file("page.js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: slots[slot[1]], _file("page.html"))


def _file(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def _scenes(diagram: Diagram) -> dict[str, Any]:
    diagram = fit(diagram, _MOST_LENGTH)
    diagram = dataclasses.replace(diagram, parts=with_regions(diagram.parts))
    closed: dict[Part, Block] = {}
    return {view.name: _scene(view(diagram), closed) for view in (Forward, Backward)}


def _scene(view: View, closed: dict[Part, Block]) -> dict[str, Any]:
    picture = view.picture
    cards, boxes = list(map(_card, picture.cards)), list(map(_card, picture.boxes))
    for turn, (block, index) in enumerate(view.blocks.items()):
        cards[index] |= {"key": f"card {turn}", "path": visible(block.path), "weights": _weights(block)}
    for box, index in view.boxes.items():
        block = closed[box] = closed.get(box) or as_block(box)
        boxes[index] |= {
            "key": f"box {index}",
            "path": visible(box.path),
            "weights": _weights(block),
            "closed": box.closed,
        }
        boxes[index]["card"] = _card(view.card(block))
    arrows = [
        vars(arrow) | {"lines": list(map(_line, arrow.lines)), "colour": palette.colour_of(arrow, view.name)}
        for arrow in picture.arrows
    ]
    return {"cards": cards, "boxes": boxes, "arrows": arrows}


def _card(card: Card) -> dict[str, Any]:
    own, flags = dict(card.attributes), ("weighted", "idle", "spread", "stacked", "alarmed")
    striped = len(card.workers) > 1 and not card.chips
    return {
        "role": card.role,
        "title": visible(card.label),
        "tooltip": visible(card.tooltip),
        "box": card.box,
        "lines": list(map(_line, card.lines)),
        "chips": [list(map(_chip, row)) for row in card.chips],
        "stripe": list(map(palette.worker_colour, card.workers[: len(palette.WORKERS)])) if striped else [],
        "flags": [flag for flag in flags if getattr(card, flag)],
        "fill": own.get("fillcolor", None if card.role == "box" else palette.fill_of(card)),
        "outline": own.get("color"),
        "ink": own.get("fontcolor"),
    }


def _line(line: Line) -> list[str]:
    return [visible(line.text), line.tone]


def _chip(chip: Chip) -> list[str]:
    return [visible(chip.text), palette.worker_colour(chip.worker)]


def _weights(block: Block) -> list[str]:
    rows = []
    for weight in block.weights[:_MOST_WEIGHTS]:
        shape, norm = "" if weight.shape is None else wording.sizes(weight.shape), wording.norms([weight.grad])
        facts = [
            f"{weight.name} {shape}",
            weight.device,
            "frozen" * weight.frozen,
            f"gradient {norm.text}" if norm else "",
        ]
        rows.append(visible(", ".join(filter(None, facts))))
    return rows + [f"and {len(block.weights) - len(rows):,} more"] * (len(block.weights) > len(rows))
