"""Plans. This package works on names and numbers, and never sees a tensor."""

from graphmod.planner.hardware import Hardware
from graphmod.planner.plan import Activity, Alternative, Forecast, NodePlan, Plan, Transfer
from graphmod.planner.search import partition

__all__ = ["Activity", "Alternative", "Forecast", "Hardware", "NodePlan", "Plan", "Transfer", "partition"]
