"""Checking, at the start of a call, that every rank is about to make the same one."""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.analysis.bytecode import names_written
from graphmod.analysis.mirror import settings_of
from graphmod.errors import PlanError, describe
from graphmod.ir.labels import label_of
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.runtime.shards import Shards
from graphmod.tables import LITERALS, leaves

_SAMPLE = 1024  # Elements of each input that are compared.


class Intent(NamedTuple):
    """What one rank is about to do."""

    model: int
    call: str
    inputs: str
    training: int
    sums: dict[tuple[int, ...], int]
    checks: list[tuple[float, float]]
    seed: int


def digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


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
            return describe(leaf) + " with a gradient" * leaf.requires_grad
        return repr(leaf) if isinstance(leaf, LITERALS) and not isinstance(leaf, torch.device) else type(leaf).__name__

    return ", ".join(map(text, leaves(inputs)))


def checksum(tensor: torch.Tensor) -> tuple[float, float]:
    """A weighted sum of some elements, and the size of its terms. Inputs may differ between ranks by rounding."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return 0.0, 0.0
    sample = tensor.detach().reshape(-1)[:: (tensor.numel() // _SAMPLE) | 1].cpu()
    sample = (sample.real + sample.imag if sample.is_complex() else sample).double().nan_to_num(0, 0, 0)
    terms = sample * torch.arange(len(sample), dtype=torch.float64, device=sample.device).sin().add(2)
    return float(terms.sum()), float(terms.norm()) if tensor.is_floating_point() or tensor.is_complex() else 0.0


def check(intents: Sequence[Intent], names: Sequence[str]) -> None:
    """`names` are those of the values that have a checksum."""
    first, sums = intents[0], dict[tuple[int, ...], int]()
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
    for rank, other in enumerate(intents):
        for name, (one, size), (two, _) in zip(names, first.checks, other.checks, strict=True):
            if not math.isclose(one, two, rel_tol=1e-12, abs_tol=1e-4 * size):
                raise PlanError(
                    f"ranks 0 and {rank} have different values for {name}.\n"
                    "  A plain tensor means the whole batch, the same on every rank: seed the ranks alike, leave out"
                    " DistributedSampler, or use model.loader."
                )
    for rank, other in enumerate(intents):
        for ranks, own in other.sums.items():
            if ranks not in sums and any(intents[each].sums.get(ranks) != own for each in ranks):
                raise PlanError(
                    f"rank {rank} has frozen other weights than a rank that shares them. Freeze them on every rank."
                )
            sums[ranks] = own
