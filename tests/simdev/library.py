"""The functions that csrc/backend.cpp exports."""

import ctypes

from .build import built_library

_native = None


def native():
    if _native is None:
        raise RuntimeError("the simulated devices are not registered: call simdev.register() first")
    return _native


def load(device_count):
    global _native
    library = ctypes.CDLL(str(built_library(device_count)))
    index, nbytes, flag = ctypes.c_int, ctypes.c_int64, ctypes.c_bool
    count, graph, error = ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p
    for function, arguments, result in [
        (library.sim_register, [], None),
        (library.sim_current_device, [], index),
        (library.sim_exchange_capacity, [index, nbytes], nbytes),
        (library.sim_exchange_broken, [index, index, flag], flag),
        (library.sim_moved, [index, index], nbytes),
        (library.sim_copies, [index, index], count),
        (library.sim_side_stream_copies, [index, index], count),
        (library.sim_host_waits, [], ctypes.c_char_p),
        (library.sim_reset_counts, [], None),
        (library.sim_write_off, [], None),
        (library.sim_launches, [], count),
        (library.sim_replays, [], count),
        (library.sim_captures, [], count),
        (library.sim_is_capturing, [], flag),
        (library.sim_graph_new, [], graph),
        (library.sim_graph_delete, [graph], None),
        (library.sim_graph_capture_begin, [graph, ctypes.c_int64, ctypes.c_int], error),
        (library.sim_graph_capture_end, [graph], error),
        (library.sim_graph_replay, [graph], error),
        (library.sim_graph_reset, [graph], error),
        (library.sim_graph_kernels, [graph], count),
        (library.sim_graph_depth, [graph], count),
    ]:
        function.argtypes, function.restype = arguments, result
    _native = library
    return library
