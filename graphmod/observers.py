"""Watching nodes as they run, for `torch.profiler` and for `debug`. While neither is on, a call only asks `active`."""

import threading
from typing import Any, Self

import torch

from graphmod import internals
from graphmod.tables import leaves
from graphmod.text import printable

debuggers: list["Debugger"] = []  # Of the whole process: workers and backward have threads of their own.


def active() -> bool:
    return True if debuggers else internals.is_profiling()


def flaw_of(tensor: torch.Tensor) -> str | None:
    """`"NaN"` or `"infinity"`, if the tensor holds one."""
    if tensor.is_meta or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = stored_values(tensor)
    return None if values.isfinite().all() else "NaN" if values.isnan().any() else "infinity"


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in a tensor of any layout, detached, in a dtype that has every operator."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided or tensor.is_nested:
        tensor = tensor.to_dense() if tensor.is_mkldnn else (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return tensor.float() if tensor.element_size() == 1 else tensor


def _in_trace(name: str) -> str:
    """The profiler copies quotes into its JSON unescaped."""
    return printable(name).replace('"', "'")


class Debugger:
    """Knows which node's backward is under way, and with `check_finite` raises at a NaN or infinity."""

    def __init__(self, check_finite: bool) -> None:
        self._check_finite = check_finite
        self.unfinished: dict[int, str] = {}  # For each thread, the title of the node whose backward it is in.

    def follow(self, title: str, result: Any, earlier: set[Any]) -> None:
        """`earlier` are the autograd nodes of the operands."""

        def enter(grads: Any) -> None:
            self.unfinished[threading.get_ident()] = title

        def leave(grads: Any, received: Any) -> None:
            if self in debuggers:
                self._check(grads, "a gradient")
            self.unfinished.pop(threading.get_ident(), None)

        self._check(result, "the result")
        pending, seen = [tensor.grad_fn for tensor in leaves(result, torch.Tensor)], {None, *earlier}
        while pending:
            # A weight's accumulator outlasts the call, and may serve several nodes.
            if (node := pending.pop()) not in seen and node.next_functions and self not in node.metadata:
                node.metadata[self] = True
                node.register_prehook(enter)
                node.register_hook(leave)
                pending += [source for source, _ in node.next_functions]

    def _check(self, value: Any, what: str) -> None:
        for tensor in leaves(value, torch.Tensor) if self._check_finite else ():
            if flaw := flaw_of(tensor):
                raise FloatingPointError(f"{what} holds {flaw}.")


class Observation:
    """One call of one node: `with Observation(name, title, operands) as seen: seen.result(function(*operands))`."""

    def __init__(self, name: str, title: str, operands: Any) -> None:
        self._title = title
        self._earlier = {tensor.grad_fn for tensor in leaves(operands, torch.Tensor)} if debuggers else set()
        self._span = torch.profiler.record_function(_in_trace(name)) if internals.is_profiling() else None

    def __enter__(self) -> Self:
        if self._span:
            self._span.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._span:
            self._span.__exit__(*error)

    def result(self, value: Any) -> Any:
        if debuggers and not internals.in_transform():
            debuggers[-1].follow(self._title, value, self._earlier)
        return value
