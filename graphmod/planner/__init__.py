"""Plans. This package works on names and numbers, and never sees a tensor."""

from graphmod.planner.plan import NodePlan, Plan
from graphmod.planner.search import partition

__all__ = ["NodePlan", "Plan", "partition"]
