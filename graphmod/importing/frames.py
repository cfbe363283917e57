"""What Python's frames say about the code that is being traced."""

import contextlib
import dis
import os
import sys
import traceback
from types import FrameType
from typing import Any

import torch

from graphmod import internals
from graphmod.ir.structure import Site

_PLUMBING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)
_TRACER = os.path.join(os.path.dirname(__file__), "tracing.py")


def _user_frame() -> FrameType | None:
    """The innermost frame of the model's own code, short of the one that began the trace."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and ((code := frame.f_code).co_filename, code.co_name) != (_TRACER, "run"):
        if not code.co_filename.startswith(_PLUMBING) or code.co_name == "forward":
            return frame
        frame = frame.f_back
    return None


def user_site() -> Site | None:
    frame = _user_frame()
    return None if frame is None else Site(frame.f_code.co_filename, frame.f_lineno)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:120]}".splitlines()[0]


def reraise_if_ours(error: Exception) -> None:
    """A name that this release of PyTorch lacks is no reason to keep a module closed, and must be heard of."""
    file = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_code.co_filename
    if os.path.dirname(file) in internals.__path__ and isinstance(error, AttributeError | ImportError | TypeError):
        error.add_note(f"graphmod does not support torch {torch.__version__}. Upgrade graphmod, or use an older torch.")
        raise error


def raised_at(error: Exception) -> Site | None:
    """Where in the model an error comes from, if that is a `raise`, an `assert` or a function that checks."""
    steps = list(traceback.walk_tb(error.__traceback__))
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS":
        return None
    own = [step for step in steps if not step[0].f_code.co_filename.startswith(_PLUMBING)]
    frame, line = ([step for step in own if not step[0].f_code.co_name.endswith("_check")] or steps)[-1]
    return Site(frame.f_code.co_filename, line)
