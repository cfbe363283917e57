"""Declare a model as a graph, run it on any devices with the same result, and draw both passes."""

from graphmod.analysis.declarations import per_shard_statistics, rowwise
from graphmod.errors import GraphError, PlanError
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.graph.declare import declare
from graphmod.graph.graph import Graph
from graphmod.graph.node import Input, Node, apply, name_nodes
from graphmod.parallel.model import ParallelModel, parallelize
from graphmod.parallel.planning import plan
from graphmod.parallel.verification import verify
from graphmod.planner import Plan
from graphmod.runtime.run import Run

__all__ = [
    "DataParallelTable",
    "Graph",
    "GraphError",
    "Input",
    "Node",
    "ParallelModel",
    "Plan",
    "PlanError",
    "Run",
    "apply",
    "declare",
    "name_nodes",
    "parallelize",
    "per_shard_statistics",
    "plan",
    "rowwise",
    "verify",
]
