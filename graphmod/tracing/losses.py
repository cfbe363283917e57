"""The standard losses: which of their arguments hold rows, and how shards' losses add up."""

import functools
import inspect
from typing import Any

from graphmod.tracing.calls import words

# One loss for each element of the broadcast operands.
PER_ELEMENT = words("""
    mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
    poisson_nll_loss gaussian_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss
""")
# One loss for each row of a matrix.
PER_ROW = words("""
    cosine_embedding_loss triplet_margin_loss triplet_margin_with_distance_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss
""")
# Classes lie along dimension 1, and a mean divides by the weight of the targets that count.
PER_CLASS = words("cross_entropy nll_loss")
ALL = PER_ELEMENT | PER_ROW | PER_CLASS | {"ctc_loss"}
CHECK_THEIR_DATA = words("gaussian_nll_loss ctc_loss")


@functools.cache
def parameters_of(function: Any) -> dict[str, Any]:
    """A function's parameters in order, with their defaults. Raises `ValueError` unless it is written in Python."""
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a valid call by name, with defaults."""
    defaults = parameters_of(function)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def result_shape(name: str, given: dict[str, Any]) -> tuple[int, ...]:
    """For the losses that cannot run without data."""
    if given["reduction"] != "none":
        return ()
    return tuple(given["log_probs"].shape[1:-1] if name == "ctc_loss" else given["input"].shape)
