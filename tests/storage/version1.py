"""The code that `version1.safetensors` needs, and the graph that it was saved from. Never write that file again."""

from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrizations

import graphmod as gm

PATH = Path(__file__).with_suffix(".safetensors")


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.settings = nn.Parameter(torch.randn(width)), {"power": 2, (1, None): [float("inf"), b"\x01"]}
        self.register_buffer("shift", torch.randn(width, dtype=torch.bfloat16), persistent=False)

    def forward(self, x):
        return (x * self.gain + self.shift) ** self.settings["power"]


def soften(x):
    return x / (1 + x.abs())


CUSTOM = [Gate, soften]


def build():
    """It was called with float64 as the default dtype."""
    shared, tied, turned, cell = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), gm.Input(4)
    tied.weight, turned.weight = shared.weight, nn.Parameter(shared.weight.t())
    tied.bias.requires_grad_(False)
    inner = gm.Graph(cell, cell >> shared >> nn.Tanh() >> tied >> turned, name="inner")
    norm = gm.per_shard_statistics(nn.BatchNorm1d(4))
    trunk = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), norm, nn.Dropout().eval())
    encoder = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, activation="gelu", batch_first=True)

    x, steps = gm.Input(4, name="x"), gm.Input((None, 2), dtype=torch.float64, name="steps")
    a = inner(inner(x) >> shared).annotate("twice", "A(B(A(x)))", fillcolor="gold").recompute()
    b = ((steps >> nn.GRU(2, 4, batch_first=True))[0] >> encoder)[:, -1, ...].on("cpu")
    c = [a, b] >> gm.CAddTable() >> gm.DataParallelTable(trunk, ["cpu", "cpu"]).eval() >> gm.rowwise(Gate(4))
    left, right = (c >> gm.rowwise(soften)).chunk(2, dim=1).unpack(2)
    phase = nn.Parameter(torch.randn(2, 2, dtype=torch.complex128).t())
    z = (torch.fft.fft(left) @ phase * 1j).real.clamp(max=float("inf")) + torch.tensor([1, 2])
    joined = [z, right.to(torch.float64)] >> gm.JoinTable(1)
    return gm.Graph([x, steps], {"joined": joined, 0: (c.max(1).values, [a])}, name="version 1")
