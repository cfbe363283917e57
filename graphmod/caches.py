"""A bounded cache whose entries can go out of date."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")
_PER_KEY = 4


class Variants(Generic[Item]):
    """Keeps a few items for each key, such as one for `train()` and one for `eval()`, and forgets the stalest key."""

    def __init__(self, keys: int) -> None:
        self._limit = keys
        self._items: dict[Hashable, list[Item]] = {}

    def find(self, key: Hashable, valid: Callable[[Item], bool]) -> Item | None:
        if (items := self._items.pop(key, None)) is None:
            return None
        self._items[key] = items
        for place, item in enumerate(items):
            if valid(item):
                items.insert(0, items.pop(place))
                return item
        return None

    def add(self, key: Hashable, item: Item) -> Item:
        self._items[key] = [item, *self._items.pop(key, [])[: _PER_KEY - 1]]
        if len(self._items) > self._limit:
            del self._items[next(iter(self._items))]
        return item

    def discard(self, condition: Callable[[Item], bool]) -> None:
        for items in self._items.values():
            items[:] = [item for item in items if not condition(item)]
