"""nngraph's layers for tables and the tensors in them, and mixtures of experts. Indices and dimensions count from 0."""

from graphmod.layers.arithmetic import CAddTable, CDivTable, CMaxTable, CMinTable, CMulTable, CSubTable, MixtureTable
from graphmod.layers.containers import Concat, ConcatTable, DepthConcat, MapTable, Parallel, ParallelTable
from graphmod.layers.experts import Experts, MixtureOfExperts
from graphmod.layers.pairs import MM, MV, CosineDistance, DotProduct, PairwiseDistance
from graphmod.layers.routing import FlattenTable, JoinTable, Narrow, NarrowTable, Select, SelectTable, SplitTable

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
    "DepthConcat",
    "DotProduct",
    "Experts",
    "FlattenTable",
    "JoinTable",
    "MapTable",
    "MixtureOfExperts",
    "MixtureTable",
    "Narrow",
    "NarrowTable",
    "PairwiseDistance",
    "Parallel",
    "ParallelTable",
    "Select",
    "SelectTable",
    "SplitTable",
]
