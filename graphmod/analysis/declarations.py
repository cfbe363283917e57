from graphmod.tracing.declarations import call_declared

__all__ = ["call_declared"]
