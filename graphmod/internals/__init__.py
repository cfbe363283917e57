"""Every use of PyTorch's private names, so that a new release of it can break only this package."""

# ruff: noqa: F403
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from graphmod.internals.autograd import *
from graphmod.internals.compiler import *
from graphmod.internals.graphs import *
from graphmod.internals.modes import *
from graphmod.internals.modules import *
from graphmod.internals.operators import *
from graphmod.internals.tensors import *
