"""A job on one machine. Its processes meet in a private folder, so there is no port to choose."""

import datetime
import os
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graphmod.distributed.launch.failures import rank_title

GRACE = 3.0  # The seconds that a rank has to clean up once it is told to stop.


@dataclass(frozen=True)
class Job:
    """The folder holds `call`, the agent's `cause`, any roll call, and the ranks' `store`, `result` and marks.

    Those are `ready-N`, and then `returned-N` or `failure-N`.
    """

    folder: Path
    devices: tuple[torch.device, ...]
    backend: str
    timeout: datetime.timedelta
    threads: int
    caller: int  # A process id.
    argv: tuple[str, ...]

    def title(self, rank: int) -> str:
        return rank_title(rank, len(self.devices), self.devices[rank])

    def write(self, name: str, value: Any) -> None:
        """A reader finds all of it or nothing."""
        draft = self.folder / f"{name}.{threading.get_ident()}.draft"
        with draft.open("wb") as file:
            pickle.dump(value, file)
        os.replace(draft, self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read(self, name: str) -> Any:
        with (self.folder / name).open("rb") as file:
            return pickle.load(file)
