"""Measurements on disk: one file for each kind of device, version of PyTorch and number of threads."""

import contextlib
import hashlib
import json
import math
import os
import platform
import tempfile
from pathlib import Path

import torch

FORMAT, VERSION = "graphmod costs", 1
_MOST_ENTRIES = 100_000
_passing: dict[Path, dict[str, float]] = {}  # What is kept only as long as this process lasts.


def _folder() -> Path:
    if chosen := os.environ.get("GRAPHMOD_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "graphmod"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def model_of(device: torch.device) -> str:
    return getattr(torch.get_device_module(device), "get_device_name", lambda _: device.type)(device)


class Store:
    """Seconds, by key. A file that is damaged or cannot be written only means measuring again."""

    def __init__(self, device: torch.device, company: str) -> None:
        """`company` says what else runs at the same time."""
        name, precision = model_of(device), torch.get_float32_matmul_precision()
        subject = f"{platform.node()}, {name}, {torch.get_num_threads()} threads, {company}, {precision} precision"
        self._subject = f"{subject}; PyTorch {torch.__version__}"

    @property
    def path(self) -> Path:
        return _folder() / f"costs-{digest(self._subject)}.json"

    def read(self) -> dict[str, float]:
        return _passing.get(self.path, {}) | self._read_file()

    def _read_file(self) -> dict[str, float]:
        with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError):
            data = json.loads(self.path.read_text(encoding="utf-8"))
            if (data["format"], data["version"]) == (FORMAT, VERSION):
                return {key: value for key, value in data["seconds"].items() if 0 < value < math.inf}
        return {}

    def write(self, seconds: dict[str, float], *, lasting: bool) -> None:
        """Adds to what is there now, which another job may have changed."""
        if not lasting:
            _passing.setdefault(self.path, {}).update(seconds)
            return
        entries = dict(list((self._read_file() | seconds).items())[-_MOST_ENTRIES:])
        data = {"format": FORMAT, "version": VERSION, "subject": self._subject, "seconds": entries}
        with contextlib.suppress(OSError, RuntimeError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
                (draft := Path(scratch) / "costs").write_text(json.dumps(data), encoding="utf-8")
                draft.replace(self.path)
