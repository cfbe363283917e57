"""How pictures look: from `Picture`s to a `Sheet`."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from graphmod.diagrams import markup, palette
from graphmod.diagrams.markup import cell, table, text
from graphmod.diagrams.palette import FAINT, FLOW, FONT, GREY, INK, RED, worker_colour
from graphmod.diagrams.picture import Arrow, Card, Chip, Line, Picture, Tone
from graphmod.diagrams.sheet import Cluster, Edge, Sheet

_STYLES = {Tone.REMARK: "i", Tone.COUNT: "b", Tone.FLAW: "b", Tone.ALARM: "b"}
_WIDEST_LINE = 50
_SHORT_HEADING = 20  # Letters of a name and layer that share a line.
_MOST_ALIGNED = 8  # Inputs, or outputs. With more, as in an unrolled cell, each is better off beside its node.
_LARGE, _HUGE = 300, 800  # Edges. Beyond these, a quick layout matters more than the best one.
_FEW_EDGES, _MOST_APART = 7, 60  # On one side of a node.
_RANKDIRS = {"down": "TB", "right": "LR", "up": "BT"}
# A graph may come from someone else's file, which must not be able to copy the reader's files into a picture.
_READ_FILES = ("image", "shapefile")


def to_sheet(
    pictures: Sequence[Picture],
    title: str | None,
    legend: Sequence[Chip],
    note: str | None,
    *,
    compact: bool,
    direction: str,
) -> Sheet:
    """Several pictures are set side by side."""
    writer = _CompactWriter if compact else _Writer
    look = {"fontname": writer.font, "fontcolor": INK, "pad": "0.15", "tooltip": " ", "newrank": "true"}
    look |= {"nodesep": "0.2" if compact else "0.3", "ranksep": "0.28", "rankdir": _RANKDIRS[direction]}
    look |= _effort(sum(len(picture.arrows) for picture in pictures))
    if footer := _footer(title, legend, note):
        look |= {"label": footer, "labelloc": "b"}
    sheet = Sheet(Cluster("graphmod", look), direction=direction)
    sheet.node_defaults = {"fontname": writer.font, "fontcolor": INK, "shape": "box"} | writer.node_defaults
    sheet.edge_defaults = {"fontname": writer.font, "fontcolor": INK} | writer.edge_defaults
    for picture in pictures:
        side = sheet.root
        if len(pictures) > 1:
            heading = text(picture.view.capitalize(), 14, FLOW[picture.view], "b")
            look = {"label": f"<{heading}>", "labeljust": "c", "peripheries": "0", "fontname": writer.font}
            sheet.root.items.append(side := Cluster(f"cluster_{picture.view}", look | {"tooltip": " "}, is_view=True))
        writer(picture).write(sheet, side)
    _widen_hubs(sheet)
    return sheet


def _widen_hubs(sheet: Sheet) -> None:
    """A node with many edges is wide enough for them to stay apart."""
    side = "height" if sheet.direction == "right" else "width"
    fans = Counter(edge.upper for edge in sheet.edges) | Counter(edge.lower for edge in sheet.edges)
    for name, edges in fans.items():
        own, is_block = sheet.nodes[name], sheet.turns[name] % 1 == 0
        if edges > _FEW_EDGES and not {"shape", side} & own.keys():
            own[side] = f"{(18 + 5 * min(edges, _MOST_APART)) / 72:.2f}"
        elif 3 < edges <= _FEW_EDGES and is_block and own.get("fixedsize") == "true":  # A sign.
            own["width"] = own["height"] = f"{9 * (edges - 1) / 72:.2f}"


def _effort(edges: int) -> dict[str, str]:
    """Graph attributes that bound Graphviz's time, for those who give it the DOT."""
    quick = {"nslimit": "1", "nslimit1": "1", "mclimit": "0.1"} if edges > _LARGE else {}
    return quick | ({"nslimit": "0", "splines": "line"} if edges > _HUGE else {})


def _column(contents: Sequence[str], align: str = "center") -> str:
    return table([cell(content, align=align, balign=align)] for content in contents)


def _chips(chips: Sequence[Chip], across: int = 4) -> str:
    cells = [cell(text(chip.text, 10, INK), bgcolor=worker_colour(chip.worker)) for chip in chips]
    return table((cells[start : start + across] for start in range(0, len(cells), across)), 2, 2)


def _stripe(workers: Sequence[int], height: int) -> str:
    return table(
        [[cell("", bgcolor=worker_colour(each), height=height) for each in workers[: len(palette.WORKERS)]]], 1, 0
    )


def _footer(title: str | None, legend: Sequence[Chip], note: str | None) -> str | None:
    rows = [text(title, 13, INK, "b")] if title else []
    if legend:
        rows.append(table([[cell(text("Devices ", 10, GREY), align="right"), cell(_chips(legend))]], padding=0))
    if note:
        rows.append(text(note, 10, GREY, width=100))
    return f"<{_column([text(' ', 6), *rows])}>" if rows else None


def _line(line: Line, size: int, align: str = "center", width: int = 60) -> str:
    """A row of a label."""
    ink, paper = palette.TONES[line.tone]
    width = 40 if line.tone in (Tone.REMARK, Tone.ALARM, Tone.FLAW) else width
    size = 12 if line.tone is Tone.COUNT else size if line.tone is Tone.PLAIN else 10
    words = text(line.text, size, None if ink == INK else ink, _STYLES.get(line.tone, ""), width)
    if paper:  # In a table of its own, the colour is no wider than the words.
        words = table([[cell(""), cell(words, bgcolor=paper, cellpadding=2), cell("")][align == "left" :]], padding=0)
    return words


class _Writer:
    """Writes one picture."""

    font = FONT
    node_defaults: ClassVar = {"margin": "0.1,0.05", "height": "0.3"}
    edge_defaults: ClassVar = {"arrowsize": "0.7", "penwidth": "1.1"}

    def __init__(self, picture: Picture) -> None:
        self._picture, self._prefix = picture, picture.view[0]

    def write(self, sheet: Sheet, root: Cluster) -> None:
        picture, clusters = self._picture, dict[int | None, Cluster]({None: root})
        for index, card in enumerate(picture.cards):
            for depth, box in enumerate(picture.boxes_around(card)):
                if box not in clusters:
                    heading = picture.boxes[box]
                    clusters[box] = cluster = Cluster(f"cluster_{self._prefix}{box}", self._cluster(heading, depth))
                    cluster.sequel = f"<{text(f'{heading.label} continued'.strip(), 10, GREY, 'i')}>"
                    cluster.number, cluster.whole = box, heading.stacked
                    clusters[heading.box].items.append(cluster)
            name = sheet.add(f"{self._prefix}{index}", self._node(card), clusters[card.box])
            sheet.turns[name] = card.turn
            if card.role in ("input", "output") and card.box is None:
                (root.top if card.role == "input" else root.bottom).append(name)
        for names in (root.top, root.bottom):
            if len(names) > _MOST_ALIGNED:
                names.clear()
        for arrow in picture.arrows:  # Both views have the inputs first, so that they mirror each other.
            upper, lower = sorted([arrow.maker, arrow.reader], key=lambda index: picture.cards[index].turn)
            sheet.edges.append(Edge(f"{self._prefix}{upper}", f"{self._prefix}{lower}", self._edge(arrow, lower)))

    def _node(self, card: Card) -> dict[str, str]:
        flow, tooltip = FLOW[self._picture.view], markup.attribute("tooltip", card.tooltip)
        if card.role == "sum":
            look = {"shape": "circle", "fixedsize": "true", "width": "0.34", "color": flow, "penwidth": "1.4"}
            return look | {
                "label": card.title,
                "fontcolor": flow,
                "tooltip": tooltip,
                "style": "filled",
                "fillcolor": "white",
            }
        terminal = card.role != "call"
        rows = [text(card.label, 12, None, "b"), *[_line(line, 11, width=_WIDEST_LINE) for line in card.lines]]
        alone = len(card.workers) == 1  # All of the card has its colour.
        rows += [text(row[0].text, 10, INK, "b") if alone else _chips(row) for row in card.chips]
        if len(card.workers) > 1 and not card.chips:
            rows.append(_stripe(card.workers, 5))
        look = {
            "label": f"<{_column(rows)}>",
            "tooltip": tooltip,
            "style": ("filled" if terminal else "filled,rounded") + ",dashed" * card.idle,
            "fillcolor": palette.fill_of(card),
            "color": FAINT if card.idle else flow if terminal else FLOW["forward"],
            "penwidth": "1.5" if card.weighted and not card.idle and not card.stacked else "0.9",
        }
        return look | ({"peripheries": "2"} if card.stacked else {}) | _own_attributes(card)

    def _cluster(self, card: Card, depth: int) -> dict[str, str]:
        """A heading is kept narrow, to leave room for the edges that enter."""
        rows = [text(card.label, 11, None, "b")] * bool(card.label)
        rows += [_line(line, 10, "left", 22 if line.tone is Tone.MARK else 60) for line in card.lines]
        plain = card.lines and card.lines[0].tone is Tone.PLAIN
        if card.label and plain and len(card.label + card.lines[0].text) <= _SHORT_HEADING:
            rows[:2] = [rows[0] + text(" ", 11) + text(card.lines[0].text, 11)]
        rows += [_chips(row, 1) for row in card.chips]
        marked = card.spread or card.stacked
        return {
            "label": f"<{_column(rows, 'left')}>" if rows else "",
            "tooltip": markup.attribute("tooltip", card.tooltip or " "),
            "fontname": self.font,
            "labeljust": "l",
            "labelloc": "t",
            "peripheries": "1",
            "margin": "10",
            "style": "filled,rounded" + ",dashed" * card.stacked,
            "fillcolor": palette.BOXES[depth % 2],
            "color": palette.BLUE if marked else palette.RULE,
            "penwidth": "1.5" if marked else "0.8",
        } | _own_attributes(card)

    def _edge(self, arrow: Arrow, lower: int) -> dict[str, str]:
        cards, backward = self._picture.cards, self._picture.view == "backward"
        ends = [cards[arrow.maker].title, cards[arrow.reader].title]
        tooltip = markup.attribute("tooltip", " → ".join(ends[::-1] if backward else ends))
        look = {"color": palette.colour_of(arrow, self._picture.view), "tooltip": tooltip}
        if backward == (lower == arrow.reader):
            look["dir"] = "back"
        if arrow.idle:
            look |= {"style": "dashed", "arrowtail": "tee", "arrowhead": "tee"}
        if arrow.has(Tone.MOVE):
            look |= {"penwidth": "2.4", "arrowsize": "0.6"}
        if arrow.carried:
            look["weight"] = "0"
        return look | _edge_label([_line(line, 10, "left") for line in arrow.lines], tooltip)


class _CompactWriter(_Writer):
    """As figures in papers look: pale boxes of one line, small signs, and plain words for inputs and outputs."""

    font = palette.PAPER_FONT
    node_defaults: ClassVar = {"margin": "0.09,0.04", "height": "0.31", "width": "0.4"}
    edge_defaults: ClassVar = {"arrowsize": "0.55", "penwidth": "1.1"}

    def _node(self, card: Card) -> dict[str, str]:
        flow = FAINT if card.idle else FLOW[self._picture.view]
        look = {"tooltip": markup.attribute("tooltip", card.tooltip), "color": flow, "penwidth": "1.1"}
        if card.role == "fork":
            return look | {"shape": "point", "width": "0.05", "height": "0.05", "label": ""}
        rows = [text(card.label, 12, width=40), *[_line(line, 10) for line in card.lines]]
        rows += [_stripe(card.workers, 3)] * (len(card.workers) > 1)
        look |= {"label": f"<{table(([cell(row)] for row in rows), padding=0)}>", "fillcolor": "#ffffff"}
        if card.role in ("input", "output"):
            look |= {"style": "filled", "color": "none", "fillcolor": "none", "margin": "0.04,0.03"}
            look |= {"width": "0.25", "height": "0.25"}
        elif (card.role == "sum" or card.family == "sign") and len(card.label) == 1 and not card.lines:
            look |= {"shape": "circle", "fixedsize": "true", "width": "0.27", "height": "0.27", "margin": "0"}
            look |= {
                "style": "filled",
                "label": f"<{text(card.label, 11 if card.label.isalpha() or card.label == '@' else 15)}>",
            }
        else:
            look |= {"style": "filled,rounded", "fillcolor": palette.FAMILIES.get(card.family, "#f4f4f2")}
        if card.workers:
            look["fillcolor"] = palette.fill_of(card) if len(card.workers) == 1 else "#ffffff"
        look["style"] += ",dashed" * card.idle
        return look | ({"peripheries": "2"} if card.stacked else {}) | _own_attributes(card)

    def _cluster(self, card: Card, depth: int) -> dict[str, str]:
        counts = "".join(text(line.text, 11, INK, "b") for line in card.lines if line.tone is Tone.COUNT)
        rows = [text(card.label + " " * bool(counts), 11, GREY) + counts] if card.label else [counts] * bool(counts)
        rows += [_line(line, 10, "left") for line in card.lines if line.tone is not Tone.COUNT]
        look = {"label": f"<{_column(rows, 'left')}>" if rows else "", "style": "filled,rounded"}
        look |= {
            "color": FLOW["forward"] if card.stacked else palette.RULE,
            "penwidth": "1.1" if card.stacked else "0.8",
        }
        return super()._cluster(card, depth) | look | _own_attributes(card)

    def _edge(self, arrow: Arrow, lower: int) -> dict[str, str]:
        look = super()._edge(dataclasses.replace(arrow, lines=[]), lower)
        look["color"] = palette.colour_of(arrow, self._picture.view)
        if self._picture.cards[arrow.reader].role == "fork":
            look["dir"] = "none"
        if arrow.has(Tone.MOVE):
            look["penwidth"] = "2"
        rows = [
            text(line.text, 10, INK, "b") if line.tone is Tone.MOVE else _line(line, 10, "left") for line in arrow.lines
        ]
        return look | _edge_label(rows, look["tooltip"])


def _edge_label(rows: list[str], tooltip: str) -> dict[str, str]:
    """The empty cells keep the words off the lines."""
    words = table(([cell(row, align="left", balign="left")] for row in rows), 0, 0)
    label = table([[cell("", width=4), cell(words), cell("", width=6)]])
    return {"label": f"<{label}>", "labeltooltip": tooltip} if rows else {}


def _own_attributes(card: Card) -> dict[str, str]:
    """The user's Graphviz attributes. Their `label` stands for the name alone, and an alarm overrules their colours."""
    pairs = [(key, value) for key, value in card.attributes if key not in ("label", *_READ_FILES)]
    own = {key: markup.attribute(key, value) for key, value in pairs if key.isidentifier()}
    return own | ({"fillcolor": palette.PINK, "color": RED, "penwidth": "3"} if card.alarmed else {})
