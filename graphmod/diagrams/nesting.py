"""Boxes for dotted names, such as those of a plan's steps or of a graph from `from_module`."""

import dataclasses
import itertools
from collections.abc import Mapping

from graphmod.diagrams.model import Block, Box, Part, joined_weights


def nest(parts: list[Part], modules: Mapping[str, str]) -> list[Part]:
    """Neighbours whose names begin alike go into a box that has that beginning for its name."""
    nested: list[Part] = []
    for head, group in itertools.groupby(parts, _head):
        members = [
            dataclasses.replace(each, parts=nest(each.parts, modules)) if isinstance(each, Box) else each
            for each in group
        ]
        nested += members if head is None or len(members) == 1 else [_box(members, modules)]
    return nested


def _head(part: Part) -> str | None:
    words = part.name.split(".")
    is_call = not isinstance(part, Block) or part.role == "call"
    return words[0] if is_call and len(words) > 1 and all(words) else None


def _box(members: list[Part], modules: Mapping[str, str]) -> Box:
    levels = zip(*[each.name.split(".")[:-1] for each in members], strict=False)
    name = ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    inner = nest([dataclasses.replace(each, name=each.name[len(name) + 1 :]) for each in members], modules)
    path = members[0].path.removesuffix(members[0].name) + name
    return Box(path, name, module=modules.get(path, ""), weights=joined_weights(inner), parts=inner)
