"""Graph files: structure and weights in one safetensors file, which names no code that loading would run."""

from graphmod.storage.files import load, save

__all__ = ["load", "save"]
