"""`summary`: a `Diagram` as a table."""

from collections.abc import Iterator
from typing import Any

from graphmod.diagrams.closing import collapse
from graphmod.diagrams.model import Block, Diagram, Part, Placement, walk
from graphmod.diagrams.subjects import Subject, check, read
from graphmod.diagrams.wording import shares, worker_names
from graphmod.planner.plan import Plan
from graphmod.text import columns, format_bytes, printable

_HEADINGS = ("node", "layer", "output", "parameters", "devices", "notes")
_MOST_RESULTS = 3


class Summary(str):
    """Text that shows as it is, without quotes, as the bare result in a REPL or notebook."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def summary(subject: Subject, *, depth: int | None = None, plan: Plan | None = None) -> Summary:
    """A table of the nodes, layers, shapes, parameters and devices of a graph or other module, a model, plan or run.

    It is a string, and nothing is printed. A shared parameter counts at its first use. `depth` is how many levels of
    nested graphs and containers to list, by default all. With `plan`, a graph's nodes are listed where that puts them.
    """
    check(subject, depth, plan)
    diagram = read(subject, depth, gradients=False, plan=plan)
    rows = list(_rows(diagram))
    filled = [place for place in range(len(_HEADINGS)) if place == 0 or any(row[place] for row in rows)]
    table = columns([[row[place] for place in filled] for row in [_HEADINGS, *_align_counts(rows)]])
    title = [printable(diagram.title)] if diagram.title else []
    return Summary("\n\n".join([*title, table, "\n".join(_totals(diagram))]))


def _rows(diagram: Diagram) -> Iterator[tuple[str, ...]]:
    first_user: dict[int, str] = {}
    for block in walk(collapse(diagram.parts)):
        if not isinstance(block, Block):
            yield (
                block.path,
                block.layer,
                _output(diagram, block),
                "",
                block.spread_over or "",
                ", ".join(_marks(block)),
            )
            continue
        if block.role == "output":
            continue
        own = [weight for weight in block.weights if weight.key not in first_user]
        borrowed = [weight for weight in block.weights if weight.key in first_user]
        first_user |= {weight.key: block.path for weight in own}
        notes = _marks(block)
        if frozen := sum(weight.size for weight in block.weights if weight.frozen):
            notes.append("frozen" if all(weight.frozen for weight in block.weights) else f"{frozen:,} frozen")
        if borrowed:
            owners = ", ".join(dict.fromkeys(first_user[weight.key] for weight in borrowed))
            notes.append(f"shares {sum(weight.size for weight in borrowed):,} with {owners}")
        notes += [each.reason for each in block.placements if each.reason and each.reason != "is pinned"]
        lazy = any(weight.shape is None for weight in own)
        count = "?" if lazy else f"{sum(weight.size for weight in own):,}" if block.weights else ""
        yield block.path, block.layer, _output(diagram, block), count, _devices(diagram, block), ", ".join(notes)


def _align_counts(rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    place = _HEADINGS.index("parameters")
    width = max(len(row[place]) for row in [_HEADINGS, *rows])
    return [(*row[:place], row[place].rjust(width), *row[place + 1 :]) for row in rows]


def _marks(part: Part) -> list[str]:
    placements = part.placements if isinstance(part, Block) else ()
    recomputed = part.recompute or any(each.recomputed for each in placements)
    return [f"pinned to {part.pin}"] * bool(part.pin) + ["recomputed"] * recomputed + [a.text for a in part.alarms]


def _output(diagram: Diagram, part: Part) -> str:
    results = part.results if part.layer else part.results[-1:]  # Of nodes that only their names group, the last.
    forms = [diagram.values[port.value].form or "?" for port in results]
    if not forms or (diagram.weights is None and set(forms) == {"?"}):
        return ""
    if len(forms) > 1 and len(set(forms)) == 1:
        return f"{len(forms)} x {forms[0]}"
    return ", ".join(forms[:_MOST_RESULTS] + [f"{len(forms) - _MOST_RESULTS} more"] * (len(forms) > _MOST_RESULTS))


def _place(diagram: Diagram, placement: Placement) -> str:
    devices = worker_names(diagram, placement.workers)
    if placement.kind == "split":
        return f"{devices} ({shares(placement.rows)})"
    return devices + " (copied)" * (placement.kind == "copied") or placement.kind


def _devices(diagram: Diagram, block: Block) -> str:
    """Where it runs if that is known, and otherwise where its weights or its measured results are."""
    if block.placements:
        return "; ".join(dict.fromkeys(_place(diagram, each) for each in block.placements))
    measurements = [diagram.values[port.value].measurement for port in block.results]
    found = [device for each in measurements if each for device in each.devices]
    return block.spread_over or ", ".join(dict.fromkeys([weight.device for weight in block.weights] or found))


def _totals(diagram: Diagram) -> Iterator[str]:
    if (weights := diagram.weights) is not None:
        total, frozen = sum(each.size for each in weights), sum(each.size for each in weights if each.frozen)
        size = format_bytes(sum(each.nbytes for each in weights))
        lazy = ", and more not yet initialised" if any(each.shape is None for each in weights) else ""
        yield f"Parameters: {total:,} ({size}), {total - frozen:,} trainable, {frozen:,} frozen{lazy}"
    if diagram.owned_bytes:
        owned = ", ".join(f"{printable(device)} {format_bytes(size)}" for device, size in diagram.owned_bytes)
        yield f"Weights, gradients and optimizer state: {owned}"
