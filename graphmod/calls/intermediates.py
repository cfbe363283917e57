"""Results that later nodes also read, such as the features beside the logits.

What the caller gets is a copy, which the gradient through those nodes does not pass. Backward is right, but asking for
that tensor's own gradient would give only a part of it, and so is refused.
"""

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.in_backward import in_backward
from graphmod.errors import GraphError, describe


class _Progress:
    """Of the present backward."""

    def __init__(self, several: bool) -> None:
        self.several, self.bypassed, self.passed = several, False, False

    def at_copies(self, reached: bool) -> None:
        self.passed = True

    def at_others(self, reached: bool) -> None:
        self.bypassed = True


def _refusal(what: str) -> GraphError:
    return GraphError(
        f"the gradient of {what} is asked for. Later nodes read that value too, and their part of its gradient stays on"
        " their workers.\n  Use model.run(...), whose grad(node) is complete, or a backward hook on the layer."
    )


def _check(progress: _Progress, copy: weakref.ref[torch.Tensor], hooks: Collection[Any], what: str, _: Any) -> None:
    if not progress.bypassed and not progress.several:
        return
    if len(hooks) > 1 or getattr(copy(), "retains_grad", False):
        raise _refusal(what)

    def at_the_end() -> None:
        if not progress.passed:  # `autograd.grad` has stopped at it.
            raise _refusal(what)

    progress.passed = False
    internals.after_backward(at_the_end)


def guarded(results: Sequence[torch.Tensor], read: Collection[int]) -> dict[int, torch.Tensor]:
    """What is to stand for each differentiable result, by its id. Later nodes have `read` those with these ids."""
    inner, others = ([each for each in results if (id(each) in read) == wanted] for wanted in (True, False))
    if not inner or len(results) < 2:
        return {}
    progress = _Progress(len(inner) > 1)
    copies = in_backward(progress.at_copies, inner)
    for copy in copies:
        hooks = internals.gradient_hooks(copy)
        copy.register_hook(functools.partial(_check, progress, weakref.ref(copy), weakref.proxy(hooks), describe(copy)))
    later = in_backward(progress.at_others, others, copies[0])
    return dict(zip(map(id, [*inner, *others]), [*copies, *later], strict=True))
