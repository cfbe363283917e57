"""Stand-ins for the three CUDA-only primitives under nn.DataParallel."""

import torch


def shim_data_parallel():
    """Let nn.DataParallel run on the simulated devices, as a baseline, for the rest of the process.

    CUDA's coalescing buffers are not imitated, so its peak memory reads a little low.
    """
    torch._C._scatter = _scatter
    torch._C._gather = _gather
    torch._C._broadcast_coalesced = _broadcast


def _device(index):
    return "cpu" if index == -1 else f"sim:{index}"


def _scatter(tensor, indices, sizes, dim, streams):
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(indices), dim)
    # A short batch gives fewer chunks than there are devices.
    return [chunk.to(_device(index)) for chunk, index in zip(chunks, indices, strict=False)]


def _gather(tensors, dim, index):
    return torch.cat([tensor.to(_device(index)) for tensor in tensors], dim)


def _broadcast(tensors, indices, buffer_size):
    return [[tensor.to(_device(index)) for tensor in tensors] for index in indices]
