"""Boxes around data-parallel regions: neighbours that the same workers run, each on its own rows."""

import dataclasses
import itertools

from graphmod.diagrams.model import Box, Part, Placement, blocks_in


def _placements(parts: list[Part]) -> list[Placement]:
    return [placement for block in blocks_in(parts) for placement in block.placements]


def _team(part: Part) -> tuple[int, ...] | None:
    """The workers that share all of a part's steps. Empty if there are none such, and None if it has no step."""
    teams = {each.workers if each.kind in ("split", "copied") else () for each in _placements([part])}
    return None if not teams else teams.pop() if len(teams) == 1 else ()


def with_regions(parts: list[Part]) -> list[Part]:
    placed = [(place, team) for place, part in enumerate(parts) if (team := _team(part)) is not None]
    found, done = list[Part](), 0
    for team, group in itertools.groupby(placed, lambda pair: pair[1]):
        places = [place for place, _ in group]
        members = parts[places[0] : places[-1] + 1]
        split = next((each for each in _placements(members) if each.kind == "split"), None)
        if team and split and (len(members) > 1 or isinstance(members[0], Box)):
            region = Placement("split", split.workers, split.rows)
            box = members[0] if len(members) == 1 else Box("", "", parts=members)
            found += [*map(_inside, parts[done : places[0]]), dataclasses.replace(box, region=region)]  # type: ignore[call-arg]
            done = places[-1] + 1
    return [*found, *map(_inside, parts[done:])]


def _inside(part: Part) -> Part:
    return dataclasses.replace(part, parts=with_regions(part.parts)) if isinstance(part, Box) else part
