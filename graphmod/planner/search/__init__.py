"""The search for a placement. It sees only numbers, and `partition` is its one entry."""

from graphmod.planner.search.entry import partition

__all__ = ["partition"]
