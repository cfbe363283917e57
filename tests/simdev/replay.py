"""`torch.sim.SIMGraph`: records kernels and replays them, as `torch.cuda.CUDAGraph` does."""

import itertools
import warnings
import weakref

from .library import native

ERROR_MODES = ["global", "thread_local", "relaxed"]

recorded = weakref.WeakValueDictionary()  # The graphs that can be replayed, oldest first.
_pool_ids = itertools.count(1)


def graph_pool_handle():
    """A token for `capture_begin(pool=...)`. Graphs that are given the same one share their memory."""
    return 0, next(_pool_ids)


def is_current_stream_capturing():
    return native().sim_is_capturing()


class SIMGraph:
    def __init__(self):
        self._handle, self._pool, self._complete = native().sim_graph_new(), None, False
        weakref.finalize(self, native().sim_graph_delete, self._handle).atexit = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        """Record the current stream's kernels, and those of streams that wait for it, in place of running them."""
        if capture_error_mode not in ERROR_MODES:
            raise RuntimeError(f"expected a capture_error_mode in {ERROR_MODES}, received {capture_error_mode!r}")
        pool = pool or graph_pool_handle()
        _check(native().sim_graph_capture_begin(self._handle, pool[1], ERROR_MODES.index(capture_error_mode)))
        self._pool = pool

    def capture_end(self):
        _check(native().sim_graph_capture_end(self._handle))
        recorded[self._handle], self._complete = self, True
        if not self.kernels:
            warnings.warn("The graph is empty. Was it captured on the wrong device or stream?", stacklevel=2)

    def replay(self):
        _check(native().sim_graph_replay(self._handle))

    def reset(self):
        """Drop the recording, and with it the graph's hold on its pool."""
        _check(native().sim_graph_reset(self._handle))
        recorded.pop(self._handle, None)
        self._complete = False

    def pool(self):
        """The token with which another capture shares this graph's memory."""
        if not self._complete:
            raise RuntimeError("pool() was called without a preceding successful capture")
        return self._pool

    @property
    def kernels(self):
        """How many kernels and copies it recorded."""
        return native().sim_graph_kernels(self._handle)

    @property
    def depth(self):
        """The length of its longest chain of kernels that wait for one another."""
        return native().sim_graph_depth(self._handle)

    def __reduce__(self):
        raise TypeError("cannot pickle or copy a SIMGraph")


def _check(error):
    if error is not None:
        raise RuntimeError(error.decode())
