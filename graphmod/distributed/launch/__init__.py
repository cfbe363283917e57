"""Starting one process for each device, or joining those that `torchrun` or `srun` started."""

from graphmod.distributed.launch.entry import launch

__all__ = ["launch"]
