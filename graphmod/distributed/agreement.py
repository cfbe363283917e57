"""Checking, at the start of a call, that every rank is about to make the same one."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.errors import PlanError, describe
from graphmod.ir.labels import label_of
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.sharding.shards import Shards
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.bytecode import names_written
from graphmod.tracing.mirror import settings_of


class Intent(NamedTuple):
    """What one rank is about to do."""

    model: int
    call: str
    inputs: str
    training: int
    trained: int
    layout: int
    numbers: list[tuple[str, list[tuple[str, float]]]]  # For each split step, those that it gives to each function.


def _settings(module: nn.Module) -> str:
    """Text may name the rank's device, and what `forward` writes may be up to date on only one rank."""
    written = names_written(code) if (code := getattr(module.forward, "__code__", None)) else frozenset()
    numbers = {name: value for name, value in settings_of(module).items() if isinstance(value, int | float)}
    shown = [f"{name}={value}" for name, value in numbers.items() if name not in written and name != "training"]
    return f"{type(module).__name__}({', '.join(shown)})"


def describe_steps(steps: Sequence[Step]) -> list[tuple[str, str]]:
    """Each step's title, and what it computes as far as its names and numbers tell."""

    def account(step: Step) -> str:
        parts = [_settings(inner) for module in step.modules for inner in module.modules()]
        given = [repr(leaf) for leaf in leaves((step.args, step.kwargs), (int, float, Ref))]
        return f"{' '.join(parts) or label_of(step.target)} of {', '.join(given)}"

    return [(step.title, account(step)) for step in steps if step.kind is Kind.CALL]


def describe_inputs(inputs: Sequence[Any]) -> str:
    def text(leaf: Any) -> str:
        if isinstance(leaf, Shards):
            return repr(leaf)
        if isinstance(leaf, torch.Tensor):
            return f"{describe(leaf)} with a gradient" if leaf.requires_grad else describe(leaf)
        return repr(leaf) if isinstance(leaf, LITERALS) and not isinstance(leaf, torch.device) else type(leaf).__name__

    return ", ".join(map(text, leaves(inputs)))


def check(intents: Sequence[Intent]) -> None:
    first = intents[0]
    for rank, other in enumerate(intents):
        if other.model != first.model:
            raise PlanError(f"rank {rank} is calling another graph, or under another plan, than rank 0.")
        if other.call != first.call:
            raise PlanError(f"the ranks are out of step: rank 0 is in {first.call}, and rank {rank} in {other.call}.")
        if other.inputs != first.inputs:
            raise PlanError(
                f"the ranks have different batches.\n  rank 0: {first.inputs}\n  rank {rank}: {other.inputs}\n"
                "  Give every rank the whole batch, or use model.loader."
            )
        if other.training != first.training:
            raise PlanError(f"ranks 0 and {rank} differ in train() and eval(). Call those on every rank.")
        if other.trained != first.trained:
            raise PlanError(f"rank {rank} has frozen other weights than rank 0. Freeze them on every rank.")


def check_settings(intents: Sequence[Intent]) -> None:
    """For ranks that have laid a region out alike. Each runs its own copy of the code on its rows."""
    for rank, other in enumerate(intents):
        for (title, ours), (_, theirs) in zip(intents[0].numbers, other.numbers, strict=True):
            if odd := next(
                (pair for pair in itertools.zip_longest(ours, theirs) if repr(pair[0]) != repr(pair[1])), None
            ):
                first, second = (f"gives {each[1]} to {each[0]}" if each else "does not" for each in odd)
                raise PlanError(
                    f"{title} is not the same on all ranks: on rank 0 it {first}, and on rank {rank} it {second}.\n"
                    "  Give every rank the same settings, and draw random ones from the same seed."
                )
