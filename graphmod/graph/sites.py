"""Where in the user's code a node is being declared."""

import os
import sys
from types import FrameType

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.structure import Site

_LIBRARIES = tuple(
    folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))
)
_CALLS = ("forward", internals.MODULE_CALL)


def look_around() -> tuple[Site | None, list[nn.Module]]:
    """The innermost line of the user's, and the modules whose calls are under way, from the outermost in."""
    site, modules = None, []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if site is None and not code.co_filename.startswith(_LIBRARIES):
            site = Site(code.co_filename, frame.f_lineno)
        if (
            code.co_name in _CALLS
            and code.co_argcount
            and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module)
        ):
            modules.append(owner)
        frame = frame.f_back
    return site, modules[::-1]
