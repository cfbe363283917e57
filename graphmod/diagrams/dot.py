"""How pictures look: from `Picture`s to a `Sheet`."""

from collections.abc import Sequence

from graphmod.diagrams import markup, palette
from graphmod.diagrams.layout import effort
from graphmod.diagrams.markup import cell, table, text
from graphmod.diagrams.palette import FAINT, FLOW, FONT, GREY, INK, RED, worker_colour
from graphmod.diagrams.picture import Arrow, Card, Chip, Line, Picture, Tone
from graphmod.diagrams.sheet import Cluster, Edge, Sheet

_STYLES = {Tone.REMARK: "i", Tone.COUNT: "b", Tone.FLAW: "b", Tone.ALARM: "b"}
_SHORT_HEADING = 20  # Letters of a name and layer that share a line.
_MOST_ALIGNED = 8  # Inputs. With more, as in an unrolled cell, each is better off beside its reader.
# A graph may come from someone else's file, which must not be able to copy the reader's files into a picture.
_READ_FILES = ("image", "shapefile")


def to_sheet(pictures: Sequence[Picture], title: str | None, legend: Sequence[Chip], note: str | None) -> Sheet:
    """Several pictures are set side by side."""
    look = {"fontname": FONT, "fontcolor": INK, "nodesep": "0.3", "ranksep": "0.28", "pad": "0.15", "tooltip": " "}
    look |= {"newrank": "true"} | effort(sum(len(picture.arrows) for picture in pictures))
    if footer := _footer(title, legend, note):
        look |= {"label": footer, "labelloc": "b"}
    sheet = Sheet(Cluster("graphmod", look))
    sheet.node_defaults = {"fontname": FONT, "fontcolor": INK, "shape": "box", "margin": "0.1,0.05", "height": "0.3"}
    sheet.edge_defaults = {"fontname": FONT, "fontcolor": INK, "arrowsize": "0.7", "penwidth": "1.1"}
    for picture in pictures:
        side = sheet.root
        if len(pictures) > 1:
            heading = text(picture.view.capitalize(), 14, FLOW[picture.view], "b")
            look = {"label": f"<{heading}>", "labeljust": "c", "peripheries": "0", "fontname": FONT, "tooltip": " "}
            sheet.root.items.append(side := Cluster(f"cluster_{picture.view}", look, is_view=True))
        _Writer(picture).write(sheet, side)
    return sheet


def _column(contents: Sequence[str], align: str = "center") -> str:
    return table([cell(content, align=align, balign=align)] for content in contents)


def _chips(chips: Sequence[Chip], across: int = 4) -> str:
    cells = [cell(text(chip.text, 10, INK), bgcolor=worker_colour(chip.worker)) for chip in chips]
    return table((cells[start : start + across] for start in range(0, len(cells), across)), 2, 2)


def _footer(title: str | None, legend: Sequence[Chip], note: str | None) -> str | None:
    rows = [text(title, 13, INK, "b")] if title else []
    if legend:
        rows.append(table([[cell(text("Devices ", 10, GREY), align="right"), cell(_chips(legend))]], padding=0))
    if note:
        rows.append(text(note, 10, GREY))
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

    def __init__(self, picture: Picture) -> None:
        self._picture, self._prefix = picture, picture.view[0]

    def write(self, sheet: Sheet, root: Cluster) -> None:
        picture, clusters = self._picture, dict[int | None, Cluster]({None: root})
        for index, card in enumerate(picture.cards):
            for depth, box in enumerate(picture.boxes_around(card)):
                if box not in clusters:
                    clusters[box] = Cluster(f"cluster_{self._prefix}{box}", self._cluster(picture.boxes[box], depth))
                    clusters[picture.boxes[box].box].items.append(clusters[box])
            name = sheet.add(f"{self._prefix}{index}", self._node(card), clusters[card.box])
            if card.role == "input" and card.box is None:
                root.top.append(name)
        if len(root.top) > _MOST_ALIGNED:
            root.top.clear()
        for arrow in picture.arrows:  # Both views have the inputs on top, so that they mirror each other.
            upper, lower = sorted([arrow.maker, arrow.reader])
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
        rows = [text(card.label, 12, None, "b"), *[_line(line, 11) for line in card.lines]]
        alone = len(card.workers) == 1  # All of the card has its colour.
        rows += [text(row[0].text, 10, INK, "b") if alone else _chips(row) for row in card.chips]
        if len(card.workers) > 1 and not card.chips:
            stripe = [cell("", bgcolor=worker_colour(each), height=5) for each in card.workers[: len(palette.WORKERS)]]
            rows.append(table([stripe], 1, 0))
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
        if card.label and card.lines and len(card.label + card.lines[0].text) <= _SHORT_HEADING:
            rows[:2] = [table([[cell(rows[0]), cell("", width=5), cell(rows[1]), cell("")]], padding=0)]
        rows += [_chips(row, 1) for row in card.chips]
        marked = card.spread or card.stacked
        return {
            "label": f"<{_column(rows, 'left')}>",
            "tooltip": markup.attribute("tooltip", card.tooltip or " "),
            "fontname": FONT,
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
        if arrow.lines:  # The empty cell keeps the words off the line.
            words = table(([cell(_line(line, 10, "left"), align="left", balign="left")] for line in arrow.lines), 0, 0)
            look |= {
                "label": f"<{table([[cell('', width=4), cell(words), cell('', width=6)]])}>",
                "labeltooltip": tooltip,
            }
        return look


def _own_attributes(card: Card) -> dict[str, str]:
    """The user's Graphviz attributes. Their `label` stands for the name alone, and an alarm overrules their colours."""
    pairs = [(key, value) for key, value in card.attributes if key not in ("label", *_READ_FILES)]
    own = {key: markup.attribute(key, value) for key, value in pairs if key.isidentifier()}
    return own | ({"fillcolor": palette.PINK, "color": RED, "penwidth": "3"} if card.alarmed else {})
