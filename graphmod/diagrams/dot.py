"""How pictures look: from `Picture`s to DOT."""

from collections.abc import Sequence
from typing import Any

import graphviz

from graphmod.diagrams import markup, wording
from graphmod.diagrams.layout import Layout
from graphmod.diagrams.picture import Arrow, Card, Chip, Line, Picture, Tone

# These two have nearly the same widths, so a file that is laid out with one still fits when shown with the other.
_FONT = "DejaVu Sans,Verdana,sans-serif"
_INK, _GREY, _FAINT = "#1a1a1a", "#555555", "#8c8c8c"
_FLOW = {"forward": "#3d4754", "backward": "#a33f00"}
# Tints of Okabe and Ito's palette for colour-blind readers. A chip always spells out its device too.
_WORKERS = ("#a5d6f3", "#f5cd7a", "#8fd6bf", "#e6bcd6", "#f7f1a0", "#f0b088", "#8fb4dc", "#cfcfcf")
_TONES = {
    Tone.PLAIN: (11, _INK),
    Tone.DETAIL: (10, _GREY),
    Tone.REMARK: (10, _GREY),
    Tone.MARK: (10, "#005a8f"),
    Tone.GRADIENT: (10, _FLOW["backward"]),
}
_CHIPS_IN_A_ROW = 4
_INCHES_A_LETTER = 0.072  # On an edge.
_MOST_ALIGNED = 8  # Inputs. With more, as in an unrolled cell, each is better off beside its reader.
_LARGE, _HUGE = 300, 800  # Cards. Beyond these, a quick layout matters more than the best one.
# A graph may come from someone else's file, which must not be able to copy the reader's files into a picture.
_READ_FILES = ("image", "shapefile")

Worker = tuple[str, int]


def to_dot(pictures: Sequence[Picture], title: str | None, workers: Sequence[str]) -> str:
    """Several pictures are set side by side. `workers` are a plan's devices, which get the first colours."""
    used = sorted({(c.device, c.turn) for each in pictures for card in each.cards for row in card.chips for c in row})
    order = dict.fromkeys([*wording.turns(workers), *used] if used else [])
    colours = {worker: _WORKERS[place % len(_WORKERS)] for place, worker in enumerate(order)}

    graph = graphviz.Digraph("graphmod")
    graph.attr(fontname=_FONT, fontcolor=_INK, nodesep="0.3", ranksep="0.3", pad="0.15", newrank="true", tooltip=" ")
    graph.attr("node", fontname=_FONT, fontcolor=_INK, shape="box", margin="0.1,0.05", height="0.3", width="0.6")
    graph.attr("edge", fontname=_FONT, arrowsize="0.7", penwidth="1.1")
    if (cards := sum(len(picture.cards) for picture in pictures)) > _LARGE:
        graph.attr(nslimit="1", nslimit1="1", mclimit="0.1")
    if cards > _HUGE:  # Lining cards up takes more than quadratic time.
        graph.attr(nslimit="0", splines="line")
    if footer := _footer(title, colours):
        graph.attr(label=footer, labelloc="b")
    for picture in pictures:
        writer = _Writer(picture, colours)
        if len(pictures) == 1:
            writer.write(graph)
            continue
        with graph.subgraph(name=f"cluster_{picture.view}") as side:
            heading = _text(picture.view.capitalize(), 14, _FLOW[picture.view], "b")
            side.attr(label=f"<{heading}>", labelloc="t", peripheries="0", margin="14")
            writer.write(side)
    return graph.source


def _text(text: str, size: int, colour: str | None, style: str = "", width: int = 60) -> str:
    opening, closing = (f"<{style}>", f"</{style}>") if style else ("", "")
    body = "<br/>".join(opening + line + closing for line in markup.lines_of(text, width))
    ink = f' color="{colour}"' if colour else ""
    return f'<font point-size="{size}"{ink}>{body}</font>'


def _table(cells: Sequence[str], align: str = "center") -> str:
    rows = "".join(f'<tr><td align="{align}" balign="{align}">{cell}</td></tr>' for cell in cells)
    return f'<table border="0" cellborder="0" cellspacing="0" cellpadding="1">{rows}</table>'


def _chips(chips: Sequence[Chip], colours: dict[Worker, str], across: int = _CHIPS_IN_A_ROW) -> str:
    cells = [f'<td bgcolor="{colours[chip.device, chip.turn]}">{_text(chip.text, 10, _INK)}</td>' for chip in chips]
    rows = "".join(f"<tr>{''.join(cells[start : start + across])}</tr>" for start in range(0, len(cells), across))
    return f'<table border="0" cellborder="0" cellspacing="2" cellpadding="2">{rows}</table>'


def _footer(title: str | None, colours: dict[Worker, str]) -> str | None:
    cells = [_text(title, 13, _INK, "b")] if title else []
    if colours:
        repeated = {device for device, turn in colours if turn}
        chips = [Chip(name, turn, f"{name}, worker {turn}" if name in repeated else name) for name, turn in colours]
        key = f"<tr><td>{_text('Devices ', 10, _GREY)}</td><td>{_chips(chips, colours, 8)}</td></tr>"
        cells.append(f'<table border="0" cellborder="0" cellspacing="0" cellpadding="0">{key}</table>')
    return f"<{_table([_text(' ', 6, None), *cells])}>" if cells else None


class _Writer:
    """Writes one picture."""

    def __init__(self, picture: Picture, colours: dict[Worker, str]) -> None:
        self._picture, self._colours, self._prefix = picture, colours, picture.view[0]
        self._layout = layout = Layout(picture)
        # Graphviz makes no room in a box for the label of an edge that enters it, so the card there has to.
        self._widths: dict[int, float] = {}
        for arrow, (_, lower), span in zip(picture.arrows, layout.ends, layout.spans, strict=True):
            if span > 1 and picture.cards[lower].box is not None:
                longest = max((len(text) for line in arrow.lines for text in line.text.split("\n")), default=0)
                self._widths[lower] = max(self._widths.get(lower, 0.6), min(longest, 30) * _INCHES_A_LETTER * 2)

    def write(self, graph: Any) -> None:
        self._fill(graph, None, 0)
        for arrow, ends, span in zip(self._picture.arrows, self._layout.ends, self._layout.spans, strict=True):
            graph.edge(*[f"{self._prefix}{end}" for end in ends], _attributes=self._edge(arrow, ends[1], span))
        inputs = [index for index, card in enumerate(self._picture.cards) if card.role == "input"]
        if 1 < len(inputs) <= _MOST_ALIGNED:
            with graph.subgraph() as row:
                row.attr(rank="same")
                for index in inputs:
                    row.node(f"{self._prefix}{index}")

    def _fill(self, graph: Any, box: int | None, depth: int) -> None:
        for kind, index in self._layout.contents[box]:
            if kind == "card":
                width = {"width": f"{self._widths[index]:.2f}"} if index in self._widths else {}
                graph.node(f"{self._prefix}{index}", _attributes=width | self._node(self._picture.cards[index]))
                continue
            with graph.subgraph(name=f"cluster_{self._prefix}{index}") as cluster:
                self._fill(cluster, index, depth + 1)
                # Set last, since the boxes inside would inherit them.
                cluster.attr(_attributes=self._cluster(self._picture.boxes[index], depth))

    def _line(self, line: Line, *, in_box: bool = False) -> str:
        """The heading of a box is kept narrow, to leave room for the edges that enter."""
        (size, colour), remark = _TONES[line.tone], line.tone is Tone.REMARK
        width = 40 if remark else 19 if in_box and line.tone is Tone.MARK else 60
        return _text(line.text, 10 if in_box else size, None if colour == _INK else colour, "i" * remark, width)

    def _node(self, card: Card) -> dict[str, str]:
        flow, own = _FLOW[self._picture.view], _own_attributes(card)
        if card.role == "sum":
            look = {"shape": "circle", "fixedsize": "true", "width": "0.34", "color": flow, "penwidth": "1.4"}
            return look | {"label": card.title, "fontcolor": flow, "tooltip": markup.attribute("tooltip", card.tooltip)}
        terminal = card.role != "call"
        cells = [_text(_title(card), 12, None, "b"), *map(self._line, card.lines)]
        cells += [_chips(row, self._colours) for row in card.chips]
        return {
            "label": f"<{_table(cells)}>",
            "tooltip": markup.attribute("tooltip", card.tooltip),
            "style": ("filled" if terminal else "filled,rounded") + ",dashed" * card.idle,
            "fillcolor": "#e9ecef" if terminal else "#f2f6fb" if card.weighted else "white",
            "color": _FAINT if card.idle else flow if terminal else _FLOW["forward"],
            "penwidth": "1.5" if card.weighted and not card.idle else "0.9",
        } | own

    def _cluster(self, card: Card, depth: int) -> dict[str, str]:
        cells = [_text(_title(card), 11, None, "b"), *[self._line(line, in_box=True) for line in card.lines]]
        return {
            "label": f"<{_table(cells, 'left')}>",
            "tooltip": markup.attribute("tooltip", card.tooltip),
            "labeljust": "l",
            "labelloc": "t",
            "peripheries": "1",
            "margin": "10",
            "style": "filled,rounded",
            "fillcolor": "white" if depth % 2 else "#f7f7f5",
            "color": _TONES[Tone.MARK][1] if card.spread else "#a6a6a6",
            "penwidth": "1.6" if card.spread else "0.8",
        } | _own_attributes(card)

    def _edge(self, arrow: Arrow, lower: int, span: int) -> dict[str, str]:
        cards = self._picture.cards
        tooltip = markup.attribute("tooltip", f"{cards[arrow.source].title} → {cards[arrow.target].title}")
        look = {"color": _FAINT if arrow.idle else _FLOW[self._picture.view], "tooltip": tooltip}
        if arrow.idle:
            look |= {"style": "dashed", "arrowtail": "tee"}
        if self._picture.view == "backward":
            look["dir"] = "back"
        if cards[lower].box is not None:  # Any slack goes to the edges that leave a box.
            look["weight"] = "3"
        if span > 1:
            look["minlen"] = str(span)
        texts = [" " + line.text.replace("\n", "\n ") for line in arrow.lines]  # The space keeps it off the line.
        if cells := [_text(text, 10, _GREY if arrow.idle else _INK) for text in texts]:
            look |= {"label": f"<{_table(cells, 'left')}>", "labeltooltip": tooltip}
        return look


def _title(card: Card) -> str:
    return dict(card.attributes).get("label", card.title)


def _own_attributes(card: Card) -> dict[str, str]:
    """The user's Graphviz attributes. Their `label` stands for the name alone, and the rest of the card stays."""
    pairs = [(key, value) for key, value in card.attributes if key not in ("label", *_READ_FILES)]
    return {key: markup.attribute(key, value) for key, value in pairs if key.isidentifier()}
