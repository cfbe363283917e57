from graphmod.tracing.specs import TensorSpec as Form

__all__ = ["Form"]
