"""Starting one process for each device, or joining those that `torchrun` started."""

from graphmod.ranks.launch.entry import launch

__all__ = ["launch"]
