"""Finding the rank that the others wait for.

A rank that times out does not know whom it waited for, and that one may only be waiting in turn. So there is a roll
call, which a thread of each rank answers with where the rank is.
"""

import datetime
import re
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch.distributed as dist

POLL = 0.25  # How often a rank looks for a roll call.
_ANSWER_WAIT = 3.0
_STOP_LIMIT = 60.0
_TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms for|Application timeout caused|[Ww]ait timeout|collective operation timeout"
)


class Board(Protocol):
    """Where the processes of a job leave values for each other."""

    def write(self, name: str, value: Any) -> None: ...

    def has(self, name: str) -> bool: ...

    def read(self, name: str) -> Any: ...


@dataclass(frozen=True)
class Whereabouts:
    waiting: bool  # For other ranks.
    stack: str


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_TIMED_OUT.search(str(error)))


def stop_limit(timeout: datetime.timedelta) -> float:
    """The seconds for which a rank may be stopped by a signal."""
    return min(timeout.total_seconds(), _STOP_LIMIT)


def stopped(title: str, timeout: datetime.timedelta) -> str:
    return f"{title} stalled: it was stopped by a signal, such as SIGSTOP, for {stop_limit(timeout):g} s."


def _is_waiting(frame: traceback.FrameSummary) -> bool:
    """Of a thread's innermost frame. A `wait` with no frame of its own is a collective's, and not an event's."""
    if Path(frame.filename).parent == Path(dist.__file__).parent:
        return True
    return ".wait(" in (frame.line or "")


def _format(stack: traceback.StackSummary) -> str:
    """The frames from the launched function on."""
    outer = [index for index, frame in enumerate(stack) if Path(frame.filename).parent == Path(__file__).parent]
    return "".join(traceback.format_list(stack[max(outer, default=-1) + 1 :])).rstrip()


def answer(board: Board, rank: int, thread: int) -> None:
    """If there is a roll call, say where the thread is that runs this rank's function."""
    if board.has("roll-call") and not board.has(f"whereabouts-{rank}"):
        frames = sys._current_frames()
        stack = traceback.extract_stack(frames[thread])
        # On an accelerator, backward runs in threads of autograd's, which `threading` did not start.
        started = {each.ident for each in threading.enumerate() if each.name.partition("-")[0] != "Dummy"}
        tips = [stack[-1], *[traceback.extract_stack(frames[each], 1)[0] for each in frames.keys() - started]]
        board.write(f"whereabouts-{rank}", Whereabouts(any(map(_is_waiting, tips)), _format(stack)))


def excuse(board: Board, rank: int, error: BaseException | None = None) -> None:
    """Answer ahead, for a rank that has left its function and so holds nobody up."""
    place = _format(traceback.extract_tb(error.__traceback__)) if error else "  Its function has returned."
    board.write(f"whereabouts-{rank}", Whereabouts(True, place))


def roll_call(board: Board, titles: Sequence[str], timeout: datetime.timedelta) -> str:
    """The account of a job in which a rank has timed out."""
    board.write("roll-call", None)
    silent, end = list(range(len(titles))), time.monotonic() + _ANSWER_WAIT
    while (silent := [rank for rank in silent if not board.has(f"whereabouts-{rank}")]) and time.monotonic() < end:
        time.sleep(0.05)
    found: dict[int, Whereabouts] = {
        rank: board.read(f"whereabouts-{rank}") for rank in range(len(titles)) if rank not in silent
    }
    waited = f"for longer than the timeout of {timeout.total_seconds():g} s"
    places = dict.fromkeys(silent, "It does not answer: it is stopped, cut off, or in a call that never yields.")
    places |= {rank: f"It is at:\n{each.stack}" for rank, each in found.items() if not each.waiting}
    if not places:
        listed = "".join(f"\n{titles[rank]}:\n{each.stack}" for rank, each in list(found.items())[:8])
        return f"the ranks waited for each other {waited}. All must make the same calls in the same order.{listed}"
    first, *others = sorted(places)
    also = f"\n  Also stalled: {', '.join(titles[rank] for rank in others[:8])}." if others else ""
    return (
        f"{titles[first]} stalled: others waited for it {waited}. {places[first]}{also}\n"
        "  If it was only busy, give launch a longer `timeout`."
    )
