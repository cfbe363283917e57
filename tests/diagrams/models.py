"""Graphs that several of these tests draw."""

import functools
import random

import torch
from torch import nn

import graphmod as gm


def unrolled(steps):
    x, start = gm.Input((steps, 3), name="x"), gm.Input(4, name="start")
    read, recur, hidden, results = nn.Linear(3, 4), nn.Linear(4, 4), start, []
    for step in range(steps):
        results.append(hidden := ((x[:, step] >> read) + (hidden >> recur)).tanh())
    return gm.Graph([x, start], torch.stack(results, 1))


def residual(blocks, width=4):
    x = hidden = gm.Input(width, name="x")
    for index in range(blocks):
        hidden = hidden + (hidden >> nn.Linear(width, width)).annotate(f"dense{index}").tanh()
    return gm.Graph(x, hidden)


def tangle(nodes, reach, seed=0):
    """Nothing in it repeats for long. Each node reads the last, and perhaps one of the `reach` before."""
    chance, made = random.Random(seed), [gm.Input(name="x")]
    for _ in range(nodes):
        function, last = chance.choice([torch.add, torch.mul, torch.tanh, torch.sin]), made[-1]
        made.append(
            function(last, chance.choice(made[-reach:])) if function in (torch.add, torch.mul) else function(last)
        )
    return gm.Graph(made[0], made[-1])


def nested(seed, nodes=10, depth=2):
    """A random graph of two inputs and two outputs. Some of its nodes are such graphs again, and some repeat."""
    chance, made = random.Random(seed), [gm.Input(4), gm.Input(4)]
    for _ in range(nodes):
        kind, one, other = chance.randrange(7), chance.choice(made[-3:]), chance.choice(made)
        if kind == 0 and depth:
            made += gm.apply(nested(chance.random(), nodes // 2, depth - 1), one, other).unpack(2)
        elif kind == 1:
            twisted = chance.random() < 0.5
            for _ in range(chance.choice([1, 1, 9])):
                one, other = (one >> nn.Linear(4, 4)) + other, one if twisted else other
            made.append(one)
        else:
            made.append([one * other, one - other, one.tanh(), one >> nn.Linear(4, 4)][kind % 4])
    return gm.Graph(made[:2], [made[-1], sum(made[-5:-1], made[0] + made[1])])


class Attention(nn.Module):
    """As Llama's: rotated queries and keys, and a mask."""

    def __init__(self, width):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x, cos, sin, mask):
        def heads(x):
            return x.unflatten(-1, (2, -1)).transpose(1, 2)

        def rotated(x):
            return x * cos + torch.cat([-x[..., 2:], x[..., :2]], -1) * sin

        q, k, v = heads(self.q_proj(x)), heads(self.k_proj(x)), heads(self.v_proj(x))
        attended = nn.functional.scaled_dot_product_attention(rotated(q), rotated(k), v, mask)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x, *shared):
        x = x + self.attention(self.norm1(x), *shared)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, layers, width=8):
        super().__init__()
        self.embed, self.layers = nn.Embedding(16, width), nn.ModuleList(Layer(width) for _ in range(layers))
        self.head = nn.Linear(width, 16)

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        angles, x = places[:, None].expand(-1, 4) / 8, self.embed(ids)
        shared = angles.cos(), angles.sin(), places[:, None] >= places
        for layer in self.layers:
            x = layer(x, *shared)
        return self.head(x)


@functools.cache
def decoder(layers=6):
    return gm.from_module(Decoder(layers), (torch.zeros(4, 5, dtype=torch.int64),))
