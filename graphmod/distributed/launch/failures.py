"""What went wrong on a rank, in a form that can reach another process."""

import contextlib
import re
import signal
import socket
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from graphmod.distributed.launch import parcels, stalls

# The seconds for which a rank that has returned stays connected, so that the others can read what it sent last. To
# stay for good would hang a rank that expects more of it.
LINGER = 2.0
_LOST_PEER = re.compile(r"gloo.transport|Connection (closed|reset) by|connectFullMesh|remote process exited")
_HINTS = {
    "SIGKILL": " The system does that to a process when memory runs out.",
    "SIGABRT": " On NCCL, that is also the end of a rank that has waited on the device for longer than the timeout.",
}


class RankTraceback(Exception):
    """The cause given to a rank's error when it is raised again elsewhere, so that its own traceback is shown."""


def rank_title(rank: int, size: int, device: torch.device) -> str:
    return f"rank {rank} of {size} ({device} of {socket.gethostname()})"


def is_echo(error: BaseException) -> bool:
    """Whether an error only follows from another rank's fault: it is a copy, or says that the rank is gone or late."""
    relayed = any(note.startswith("This happened on rank") for note in getattr(error, "__notes__", ()))
    return relayed or isinstance(error.__cause__, RankTraceback) or is_lost_peer(error) or stalls.is_timeout(error)


def is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, dist.DistNetworkError) or (
        isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
    )


def returned_early(who: str) -> str:
    return f"The function had already returned on {who}. All ranks must make the same calls of a model."


def death(title: str, code: int) -> str:
    """The account of a process that ended without an error of its own."""
    if code >= 0:
        return f"{title} exited with status {code} before its function returned."
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"{title} was killed by {name}.{_HINTS.get(name, '')}"


def _without_constructor(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


@dataclass(frozen=True)
class Failure:
    """An exception. Many cannot be pickled as they are, so there are several `attempts`, the most faithful first."""

    title: str
    moment: float
    echo: bool
    timed_out: bool
    message: str
    notes: tuple[str, ...]
    trace: str
    attempts: tuple[bytes, ...]

    @staticmethod
    def of(error: BaseException, title: str, definitions: Sequence[Any]) -> "Failure":
        moment, kind, attempts = time.monotonic(), type(error), []
        for form in (error, (kind, error.args, vars(error)), (kind, (str(error),), {})):
            with contextlib.suppress(Exception):
                attempts.append(parcels.pack_reply(form, definitions))
        notes, trace = tuple(getattr(error, "__notes__", ())), "".join(traceback.format_exception(error))
        return Failure(
            title, moment, is_echo(error), stalls.is_timeout(error), str(error), notes, trace, tuple(attempts)
        )

    def error(self, definitions: Sequence[Any]) -> BaseException:
        """The exception again, of its own type where that can be had."""
        error: BaseException = RuntimeError(self.message)
        for attempt in self.attempts:
            with contextlib.suppress(Exception):
                form = parcels.unpack_reply(attempt, definitions)
                found = _without_constructor(*form) if isinstance(form, tuple) else form
                if str(found) == self.message:
                    error = found
                    break
        error.__notes__ = [*self.notes, f"on {self.title}"]
        error.__cause__ = RankTraceback(f"on {self.title}:\n{self.trace.rstrip()}")
        return error
