"""What the replayed parts of one model share: the kinds of call that have captures, and what there is to tell."""

import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from graphmod.ir.steps import Step
from graphmod.replay.survey import Obstacle
from graphmod.text import printable

Item = TypeVar("Item")
MOST_KINDS = 8
_PATIENCE = 256  # Calls for which an item that is of use may rest, before another takes its place.
_MOST_NOTES = 12


class Recent(Generic[Item]):
    """At most `limit` items. A capture costs several steps, so one that `is_of_use` does not give way at once."""

    def __init__(self, limit: int, make: Callable[[], Item], is_of_use: Callable[[Item], bool]) -> None:
        self._limit, self._make, self._is_of_use = limit, make, is_of_use
        self._items: dict[Hashable, tuple[Item, int]] = {}  # With the time of its last use, the stalest first.
        self._time = 0

    def find(self, key: Hashable) -> Item | None:
        """None if it is not there, and there is no room for it."""
        self._time += 1
        if (found := self._items.pop(key, None)) is None and len(self._items) == self._limit:
            for other, (item, time) in self._items.items():
                if not self._is_of_use(item) or self._time - time > _PATIENCE:
                    del self._items[other]
                    break
            else:
                return None
        item = found[0] if found else self._make()
        self._items[key] = item, self._time
        return item

    def clear(self) -> None:
        self._items.clear()


class Kind:
    """What each part keeps for one kind of call, such as one shape of batch."""

    def __init__(self) -> None:
        self.parts = weakref.WeakKeyDictionary[Any, dict[int, Any]]()
        self.has_captures = False


def reason_of(error: Exception) -> str:
    while isinstance(error.__context__, RuntimeError) and isinstance(error, RuntimeError):
        error = error.__context__  # Ending a failed capture raises errors of its own.
    if isinstance(error, Obstacle):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "has no room for a capture"
    return f"fails to be captured ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"


class Replays:
    """A part may have `in_flight` calls of one kind that wait for their backward. Further ones run as usual."""

    def __init__(self, microbatches: int) -> None:
        self.in_flight = max(4, microbatches)
        self.ended = False
        self.kind: Kind | None = None  # Of the call that is running, if it may have captures.
        self._kinds = Recent(MOST_KINDS, Kind, lambda kind: kind.has_captures)
        self._notes: dict[str, None] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        notes = list(self._notes)
        if len(notes) > _MOST_NOTES:
            notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES} more are not replayed, which model.code names."]
        return tuple(notes)

    def begin(self, key: Hashable) -> None:
        """Before each call."""
        self.kind = None if self.ended else self._kinds.find(key)
        if self.kind is None and not self.ended:
            self.note(f"Only {MOST_KINDS} kinds of call are replayed at a time. Pad batches to fewer shapes.")

    def note(self, text: str) -> None:
        self._notes[printable(text)] = None

    def refuse(self, step: Step, reason: str) -> None:
        title = step.title
        self.note(f"{title[0].upper()}{title[1:]} is not replayed, because it {reason}.")

    def end(self, title: str, what: str) -> None:
        """A first replay has differed from the ordinary step."""
        text = f"Replay has ended: in {title}, {what} differed from an ordinary step's. All now runs as usual."
        self.ended, self.kind, self._notes = True, None, {printable(text): None, **self._notes}
        self._kinds.clear()
        warnings.warn(text, RuntimeWarning, stacklevel=2)
