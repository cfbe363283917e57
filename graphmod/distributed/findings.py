"""What a checked run finds out, and steady runs of the same program then go by."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphmod.ir.structure import Ref


class RankReport(NamedTuple):
    """One rank's account of a checked run. Analysis sees neither autocast, nor which gradients backward leaves out."""

    codes: dict[Hashable, int]  # Of the messages that it has sent.
    outputs: dict[Ref, list[tuple[torch.dtype, bool]]]  # The dtype of each tensor, and whether it needs a gradient.
    loss: tuple[torch.dtype, int, bool] | None
    drew: bool
    missing: list[int]  # Shared weights with no gradient there.
    inputs: list[bool]  # Which inputs have a gradient there.
    sparse: bool  # Some gradient's shape depends on the data.


@dataclass(frozen=True)
class Findings:
    """The reports of all ranks, as one. `digests` tell whether later reports are the same."""

    digests: list[float]
    codes: dict[Hashable, int]
    outputs: dict[Ref, list[tuple[torch.dtype, bool]]]
    loss: tuple[torch.dtype, int, bool] | None
    drew: bool
    missing: list[frozenset[int]]
    inputs: list[bool]
    sparse: bool

    @staticmethod
    def of(digests: list[float], reports: list[Any]) -> "Findings":
        return Findings(
            digests,
            {key: code for report in reports for key, code in report.codes.items()},
            {ref: kinds for report in reports for ref, kinds in report.outputs.items()},
            next((report.loss for report in reports if report.loss), None),
            any(report.drew for report in reports),
            [frozenset(report.missing) for report in reports],
            [any(column) for column in zip(*[report.inputs for report in reports], strict=True)],
            any(report.sparse for report in reports),
        )
