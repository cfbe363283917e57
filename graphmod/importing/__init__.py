"""Opening an existing PyTorch model as a graph."""

from graphmod.importing.entry import from_module

__all__ = ["from_module"]
