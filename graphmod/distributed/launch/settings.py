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
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.enabled",
)
# Under `torch.backends`, each with the function that reads it and the one that sets it.
_SWITCHES = (
    ("cuda.flash_sdp_enabled", "cuda.enable_flash_sdp"),
    ("cuda.mem_efficient_sdp_enabled", "cuda.enable_mem_efficient_sdp"),
    ("cuda.math_sdp_enabled", "cuda.enable_math_sdp"),
    ("cuda.cudnn_sdp_enabled", "cuda.enable_cudnn_sdp"),
    ("cuda.fp16_bf16_reduction_math_sdp_allowed", "cuda.allow_fp16_bf16_reduction_math_sdp"),
    ("mha.get_fastpath_enabled", "mha.set_fastpath_enabled"),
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


def _cudnn_tf32() -> bool | None:
    try:
        return torch.backends.cudnn.allow_tf32
    except RuntimeError:  # As above.
        return None


@dataclass(frozen=True)
class Settings:
    """Random state, and the switches that change results."""

    random: RandomState
    dtype: torch.dtype
    grad: bool
    determinism: int
    precision: str
    cudnn_tf32: bool | None
    flags: tuple[Any, ...]
    switches: tuple[bool, ...]

    @staticmethod
    def capture() -> "Settings":
        return Settings(
            RandomState.capture(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_deterministic_debug_mode(),
            _matmul_precision(),
            _cudnn_tf32(),
            operator.attrgetter(*_FLAGS)(torch.backends),
            tuple(operator.attrgetter(read)(torch.backends)() for read, _ in _SWITCHES),
        )

    def apply(self) -> None:
        self.random.begin()
        torch.set_default_dtype(self.dtype)
        torch.set_grad_enabled(self.grad)
        torch.set_deterministic_debug_mode(self.determinism)
        if self.precision != _matmul_precision():
            torch.set_float32_matmul_precision(self.precision)
        if self.cudnn_tf32 is not None and self.cudnn_tf32 != _cudnn_tf32():
            torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        for (_, write), value in zip(_SWITCHES, self.switches, strict=True):
            operator.attrgetter(write)(torch.backends)(value)
        for flag, value in zip(_FLAGS, self.flags, strict=True):
            owner, _, name = flag.rpartition(".")
            if operator.attrgetter(flag)(torch.backends) != value:
                setattr(operator.attrgetter(owner)(torch.backends), name, value)
