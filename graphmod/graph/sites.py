"""Where in the user's code a node is being declared."""

import itertools
import os
import secrets
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.structure import Site

_LIBRARIES = tuple(
    folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
)
_CALLS = ("forward", internals.MODULE_CALL)
# Nodes run in the order of these numbers. The random start keeps a pickled graph from mistaking another process's.
serials = itertools.count(secrets.randbits(48) << 40)


def is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def users_own(site: Site | None, around: Site | None) -> Site | None:
    """A line of PyTorch's tells the user nothing, so the line that led to it stands in."""
    return around if site is None or site.file.startswith(_LIBRARIES) else site


def calling_site() -> Site | None:
    """The user's line that called into graphmod. The command has none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code):
        if frame.f_globals.get("__package__") == "graphmod.cli":
            return None
        frame = frame.f_back
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno)


def is_called_by_torch(depth: int) -> bool:
    return sys._getframe(depth).f_code.co_filename.startswith(_LIBRARIES[1])


def user_frames() -> Iterator[FrameType]:
    """From the innermost out."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_library(frame.f_code):
            yield frame
        frame = frame.f_back


def under_construction() -> list[Any]:
    """The objects whose `__init__` is running."""
    frames = [frame for frame in user_frames() if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount]
    return [frame.f_locals.get(frame.f_code.co_varnames[0]) for frame in frames]


def look_around() -> tuple[Site | None, list[nn.Module]]:
    """The innermost line of the user's, and the modules whose calls are under way, from the outermost in."""
    site, modules = None, []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if site is None and not is_library(code):
            site = Site(code.co_filename, frame.f_lineno)
        if (
            code.co_name in _CALLS
            and code.co_argcount
            and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module)
        ):
            modules.append(owner)
        frame = frame.f_back
    return site, modules[::-1]
