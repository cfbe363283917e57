"""The state of a training run, in a form that does not depend on the plan."""

from graphmod.storage.checkpoints.loading import load_checkpoint
from graphmod.storage.checkpoints.saving import save_checkpoint
from graphmod.storage.checkpoints.weights import gather_state_dict

__all__ = ["gather_state_dict", "load_checkpoint", "save_checkpoint"]
