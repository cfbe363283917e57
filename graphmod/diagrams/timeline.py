"""The timeline view: what each worker does through a plan's step, and its peak memory.

It is DOT too, with every position given, so that it comes in the same formats as the other views.
"""

import itertools
import math
import operator
from collections.abc import Hashable, Iterator
from dataclasses import replace

from graphmod.diagrams import markup, palette, wording
from graphmod.diagrams.model import Diagram
from graphmod.diagrams.palette import FONT, GREY, INK, RULE, lighter, worker_colour
from graphmod.diagrams.sheet import Cluster, Sheet
from graphmod.errors import count
from graphmod.planner.axes import in_words
from graphmod.planner.plan import Activity, Forecast, Plan
from graphmod.planner.report import format_seconds
from graphmod.text import format_bytes

# In points.
_WIDTHS, _ROW, _BAR, _STRIP, _METER = (560, 1280), 46, 26, 7, 110
_A_LETTER = 0.64  # Of the type's size.
_FEW, _MOST_ROWS = 8, 30
_SUBJECT = operator.attrgetter("kind", "microbatch", "chunk")
_LETTERS = {"forward": "F", "backward": "B", "weights": "W", "recompute": "R", "optimizer": "O"}
_KEY = {
    "forward": "forward",
    "backward": "backward",
    "weights": "backward for weights",
    "recompute": "recompute",
    "optimizer": "optimizer",
    "transfer": "transfer",
    "reduce": "sum of gradients",
}


def to_sheet(plan: Plan, title: str | None) -> Sheet:
    return _Chart(plan, title).sheet


def _joined(activities: list[Activity], gap: float) -> list[Activity]:
    """Neighbours of one kind, micro-batch and chunk become one bar."""
    bars: list[Activity] = []
    for each in sorted(activities, key=lambda each: each.start):
        last = bars[-1] if bars else None
        if last and _SUBJECT(last) == _SUBJECT(each) and each.start - last.stop <= gap:
            bars[-1] = replace(last, stop=max(last.stop, each.stop), nodes=last.nodes + each.nodes)
        else:
            bars.append(each)
    return bars


def _teams(plan: Plan, rows: dict[int, list[Activity]], forecasts: dict[int, Forecast]) -> list[list[int]]:
    """Of many workers, neighbours that do the same share a row."""

    def doing(worker: int) -> Hashable:
        own = forecasts.get(worker)
        work = tuple(replace(each, worker=0) for each in rows[worker])
        return (work, own and (own.busy, own.peak_bytes, own.capacity)) if len(plan.devices) > _FEW else worker

    return [list(team) for _, team in itertools.groupby(sorted(rows), doing)]


def _waits_in_bars(plan: Plan, end: float) -> bool:
    """Whether a worker's bars are visibly longer than the time that it computes for."""
    waits = {each.worker: -each.busy for each in plan.forecasts}
    for each in plan.timeline:
        if each.kind in _LETTERS and each.worker in waits:
            waits[each.worker] += each.stop - each.start
    return any(seconds > 0.01 * end for seconds in waits.values())


def _ticks(end: float) -> Iterator[float]:
    power = 10 ** math.floor(math.log10(end / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= 8)
    return (turn * step for turn in range(int(end / step) + 1))


def _seconds(seconds: float) -> str:
    return format_seconds(seconds).replace(" us", " µs")


def _tooltip(bar: Activity) -> str:
    batch = "" if bar.microbatch is None else f" of micro-batch {bar.microbatch}"
    batch += f" in chunk {bar.chunk + 1}" * bool(bar.chunk)
    nodes = list(dict.fromkeys(bar.nodes))
    listed = ", ".join(nodes if len(nodes) <= 6 else [*nodes[:3], "…", nodes[-1]])
    return f"{_KEY[bar.kind]}{batch}, {_seconds(bar.stop - bar.start)}" + f": {listed}" * bool(nodes)


class _Chart:
    """The origin is at the start of the first row's top, and y grows downwards."""

    def __init__(self, plan: Plan, title: str | None) -> None:
        self.sheet = Sheet(Cluster("graphmod", {"layout": "nop", "pad": "0.2", "tooltip": " "}))
        self.sheet.node_defaults = {
            "fontname": FONT,
            "shape": "box",
            "margin": "0",
            "style": "filled",
            "label": "",
        }
        self._names = Diagram(devices=list(plan.devices), ranks=plan.ranks)
        self._end = max(plan.step_time or 0, *[each.stop for each in plan.timeline]) or 1e-6
        rows: dict[int, list[Activity]] = {each.worker: [] for each in plan.forecasts if not each.busy}
        for activity in plan.timeline:
            rows.setdefault(activity.worker, []).append(activity)
        passes = [each.stop - each.start for each in plan.timeline if each.kind == "forward"]
        typical = sorted(passes)[len(passes) // 2] if passes else 0  # It should have room for its label.
        self._width = min(max(_WIDTHS[0], 22 * self._end / (typical or self._end)), _WIDTHS[1])
        forecasts = {each.worker: each for each in plan.forecasts}
        self._most = max((each.peak_bytes for each in plan.forecasts), default=0) or 1

        teams = _teams(plan, rows, forecasts)[:_MOST_ROWS]
        missing = len(plan.devices) - sum(map(len, teams))
        bottom = (len(teams) + bool(missing)) * _ROW
        self._heading(plan, title)
        for tick in _ticks(self._end):
            self._box(self._x(tick), -2, 0.01, bottom + 4, "none", "#dddddd")
            self._words(_seconds(tick) if tick else "0", self._x(tick), bottom + 12, colour=GREY)
        for place, team in enumerate(teams):
            self._row(team, rows[team[0]], forecasts.get(team[0]), place * _ROW + 4)
        if missing:
            self._words(f"… and {count(missing, 'more worker')}", self._width / 2, (len(teams) + 0.4) * _ROW)
        self._key(plan, bottom + 32)

    def _x(self, seconds: float) -> float:
        return seconds / self._end * self._width

    def _heading(self, plan: Plan, title: str | None) -> None:
        batches = f", {plan.microbatches} micro-batches" * (plan.microbatches > 1)
        schedule = f" ({plan.schedule})" * (plan.schedule != "1f1b")
        costs = f" from {plan.costs} costs" if plan.costs else ""
        lines = [f'Strategy "{plan.strategy}"{schedule}{batches}: a step of {_seconds(self._end)}, predicted{costs}']
        if len(mesh := plan.mesh) > 1:
            lines.append(f"Mesh: {in_words(mesh)}")
        for place, line in enumerate(reversed(lines)):
            self._words(line, 0, -18 - 16 * place, 11, side=1)
        if title:
            self._words(" ".join(title.split())[:80], 0, -22 - 16 * len(lines), 13, style="b", side=1)
        if plan.forecasts:
            self._words("idle", self._width + 46, -14, colour=GREY, side=-1)
            self._words("peak memory", self._width + 62, -14, colour=GREY, side=1)

    def _row(self, team: list[int], activities: list[Activity], forecast: Forecast | None, top: float) -> None:
        middle, colour = top + _BAR / 2, worker_colour(team[0])
        self._words(wording.worker_names(self._names, team), -10, middle, 11, style="b", side=-1)
        self._box(0, top, self._width, _BAR, "#00000009", "none", tooltip="idle")
        work = [each for each in activities if each.kind in _LETTERS]
        for lane in (work, [each for each in activities if each.kind not in _LETTERS]):
            for bar in _joined(lane, self._end / self._width / 2):
                left, width = self._x(bar.start), max(self._x(bar.stop - bar.start), 0.6)
                label = _LETTERS.get(bar.kind, "") + ("" if bar.microbatch is None else str(bar.microbatch))
                self._bar(bar.kind, colour, left, top, width, label, _tooltip(bar))
                for mark in range(min(bar.chunk, 3) if bar.kind in _LETTERS else 0):
                    self._box(left, top + _BAR - 3 - 3 * mark, width, 2, INK, "none", tooltip=_tooltip(bar))
        if forecast is None:
            return
        idle, left = max(0.0, 1 - forecast.busy / self._end), self._width + 62
        self._words(f"{idle:.0%}", self._width + 46, middle, side=-1)
        self._box(left, top + _BAR - 8, max(_METER * forecast.peak_bytes / self._most, 0.6), 8, colour, GREY)
        capacity = f" of {format_bytes(forecast.capacity)}" if forecast.capacity else ""
        self._words(format_bytes(forecast.peak_bytes) + capacity, left, top + 7, side=1)

    def _bar(
        self, kind: str, colour: str, left: float, top: float, width: float, label: str, tooltip: str = ""
    ) -> None:
        """Work is in the worker's colour. What it sends or sums runs beneath, since the two may overlap."""
        if kind not in _LETTERS:
            fill = palette.FLOW["forward"] if kind == "transfer" else "#ffffff"
            self._box(left, top + _BAR + 2, width, _STRIP, fill, palette.FLOW["forward"], tooltip=tooltip)
            return
        fills = {"forward": lighter(colour, 0.65), "backward": colour, "weights": palette.darker(colour)}
        fill = "#ffffff" if kind == "recompute" else fills.get(kind, RULE)
        letters = {each: len(each) + 0.6 * each.startswith(("O", "W")) for each in (label, label[1:])}  # Two are wide.
        fitting = [each for each, number in letters.items() if number * 10 * _A_LETTER + 1 <= width]
        look = (
            {"label": f"<{markup.text(fitting[0], 10, INK, 'b' * (kind == 'backward'))}>"}
            if fitting and fitting[0]
            else {}
        )
        look["style"] = "filled,dashed" if kind == "recompute" else "filled"
        self._box(left, top, width, _BAR, fill, GREY if width > 2 else fill, tooltip=tooltip, **look)

    def _key(self, plan: Plan, top: float) -> None:
        left, kinds = 0.0, {each.kind for each in plan.timeline}
        for kind in [kind for kind in _KEY if kind in kinds]:
            shift = 0 if kind in _LETTERS else _BAR / 2 + 2 + _STRIP / 2
            self._bar(kind, worker_colour(0), left, top - shift, 20, _LETTERS.get(kind, ""))
            self._words(_KEY[kind], left + 26, top + _BAR / 2, side=1)
            left += 36 + len(_KEY[kind]) * 10 * _A_LETTER
        self._box(left, top, 20, _BAR, "#00000009", "none")
        self._words("idle", left + 26, top + _BAR / 2, side=1)
        notes = ["Numbers are micro-batches."] if plan.microbatches > 1 else []
        if any(each.chunk for each in plan.timeline):
            notes.append("A line marks each later chunk of a worker.")
        waits = "Idle also counts waits within bars: for the host, a shared device or a slower worker."
        for row, words in enumerate(filter(None, [" ".join(notes), waits * _waits_in_bars(plan, self._end)]), 1):
            self._words(words, 0, top + _BAR + 14 * row, colour=GREY, side=1)

    def _box(self, left: float, top: float, width: float, height: float, fill: str, line: str, **look: str) -> None:
        look["tooltip"] = markup.attribute("tooltip", look.get("tooltip") or " ")
        size = {"width": f"{width / 72:.4f}", "height": f"{height / 72:.4f}", "penwidth": "0.6"}
        size["fixedsize"] = "false" if fill == "none" == line else "true"
        position = f"{left + width / 2:.2f},{-top - height / 2:.2f}"
        self.sheet.add(f"t{len(self.sheet.nodes)}", {"pos": position, "fillcolor": fill, "color": line} | size | look)

    def _words(
        self, words: str, x: float, y: float, size: int = 10, colour: str = INK, style: str = "", side: int = 0
    ) -> None:
        """They begin at `x` if `side` is 1, and end there if it is -1."""
        width = (
            math.ceil(sum(1 if letter.isascii() else 1.6 for letter in words) * size * (0.74 if style else 0.62)) + 4
        )
        align = ("center", "left", "right")[side]
        label = markup.table(
            [[markup.cell(markup.text(words, size, colour, style, 200), width=width, align=align)]], 0, 0
        )
        self._box(x + (side - 1) * width / 2, y - size / 2, width, size, "none", "none", label=f"<{label}>")
