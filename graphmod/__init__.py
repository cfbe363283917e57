"""Declare a model as a graph, run it on any devices with the same result, and draw both passes."""

from graphmod.diagrams import debug, draw, summary
from graphmod.distributed.launch import launch
from graphmod.errors import GraphError, PlanError
from graphmod.fusion.switch import unfused
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.graph.declare import declare
from graphmod.graph.graph import Graph
from graphmod.graph.node import Input, Node, apply, name_nodes
from graphmod.importing import from_module
from graphmod.layers import (
    MM,
    MV,
    CAddTable,
    CDivTable,
    CMaxTable,
    CMinTable,
    CMulTable,
    Concat,
    ConcatTable,
    CosineDistance,
    CSubTable,
    DepthConcat,
    DotProduct,
    Experts,
    FlattenTable,
    JoinTable,
    MapTable,
    MixtureOfExperts,
    MixtureTable,
    Narrow,
    NarrowTable,
    PairwiseDistance,
    Parallel,
    ParallelTable,
    Select,
    SelectTable,
    SplitTable,
)
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.parallelizing import parallelize
from graphmod.parallel.planning import plan
from graphmod.parallel.verification import verify
from graphmod.planner import Hardware, Plan
from graphmod.runtime.run import Run
from graphmod.storage import gather_state_dict, load, load_checkpoint, save, save_checkpoint, save_weights
from graphmod.tracing.declarations import dimensions, per_shard_statistics, rowwise

__all__ = [
    "MM",
    "MV",
    "CAddTable",
    "CDivTable",
    "CMaxTable",
    "CMinTable",
    "CMulTable",
    "CSubTable",
    "Concat",
    "ConcatTable",
    "CosineDistance",
    "DataParallelTable",
    "DepthConcat",
    "DotProduct",
    "Experts",
    "FlattenTable",
    "Graph",
    "GraphError",
    "Hardware",
    "Input",
    "JoinTable",
    "MapTable",
    "MixtureOfExperts",
    "MixtureTable",
    "Narrow",
    "NarrowTable",
    "Node",
    "PairwiseDistance",
    "Parallel",
    "ParallelModel",
    "ParallelTable",
    "Plan",
    "PlanError",
    "Run",
    "Select",
    "SelectTable",
    "SplitTable",
    "apply",
    "debug",
    "declare",
    "dimensions",
    "draw",
    "from_module",
    "gather_state_dict",
    "launch",
    "load",
    "load_checkpoint",
    "name_nodes",
    "parallelize",
    "per_shard_statistics",
    "plan",
    "rowwise",
    "save",
    "save_checkpoint",
    "save_weights",
    "summary",
    "unfused",
    "verify",
]
