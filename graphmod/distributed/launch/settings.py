"""What a script sets for its whole process before `launch`, and expects to hold inside."""

import operator
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# Under `torch.backends`. The newer spellings of precision can be read however they were set.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.enabled",
)


@dataclass(frozen=True)
class RandomState:
    """The generators of the host: PyTorch's, Python's and NumPy's."""

    seed: int
    states: tuple[torch.Tensor, Any, Any]

    @staticmethod
    def capture() -> "RandomState":
        return RandomState(torch.initial_seed(), (torch.get_rng_state(), random.getstate(), np.random.get_state()))

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        random.setstate(self.states[1])
        np.random.set_state(self.states[2])

    def begin(self) -> None:
        """Restore it, with accelerators as `torch.manual_seed` left them."""
        torch.manual_seed(self.seed)
        self.restore()


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set through `fp32_precision`, and PyTorch refuses to mix the two spellings.
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


@dataclass(frozen=True)
class Settings:
    """Random state, and the switches that change results."""

    random: RandomState
    dtype: torch.dtype
    grad: bool
    determinism: int
    precision: str
    flags: tuple[Any, ...]

    @staticmethod
    def capture() -> "Settings":
        return Settings(
            RandomState.capture(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_deterministic_debug_mode(),
            _matmul_precision(),
            operator.attrgetter(*_FLAGS)(torch.backends),
        )

    def apply(self) -> None:
        self.random.begin()
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.grad)
        torch.set_deterministic_debug_mode(self.determinism)
        if self.precision != _matmul_precision():
            torch.set_float32_matmul_precision(self.precision)
        for flag, value in zip(_FLAGS, self.flags, strict=True):
            owner, _, name = flag.rpartition(".")
            if operator.attrgetter(flag)(torch.backends) != value:
                setattr(operator.attrgetter(owner)(torch.backends), name, value)
