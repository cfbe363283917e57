"""Graph files and checkpoints. Neither names any code that loading would run."""

from graphmod.storage.checkpoints import gather_state_dict, load_checkpoint, save_checkpoint
from graphmod.storage.files import load, save
from graphmod.storage.saving_weights import save_weights

__all__ = ["gather_state_dict", "load", "load_checkpoint", "save", "save_checkpoint", "save_weights"]
