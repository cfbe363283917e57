"""Graphs that several of these tests draw."""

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
