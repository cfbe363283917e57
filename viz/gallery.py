"""Renders the diagrams in this folder: `python viz/gallery.py`."""

import argparse
from pathlib import Path

import torch
from torch import nn

import graphmod as gm
from graphmod.layers import JoinTable, NarrowTable, ParallelTable


def three_inputs() -> gm.Graph:
    """Three inputs go through a table on two workers, and two branches each read two of its three results."""
    a, b, c = gm.Input(20), gm.Input(10), gm.Input(10)
    branches = ParallelTable(nn.Sequential(nn.Linear(20, 10), nn.Linear(10, 10)), nn.Identity(), nn.Identity())
    trunk = [a, b, c] >> gm.DataParallelTable(branches, devices=["cpu", "cpu"])
    left = trunk >> NarrowTable(0, 2) >> JoinTable(1) >> nn.Linear(20, 5)
    right = trunk >> NarrowTable(1, 2) >> JoinTable(1) >> nn.Linear(20, 5)
    joined = [left, right] >> JoinTable(1)
    gm.name_nodes(locals())
    return gm.Graph([a, b, c], joined)


def lstm_cell(inputs: int = 32, width: int = 64) -> gm.Graph:
    x, h, c = gm.Input(inputs), gm.Input(width), gm.Input(width)
    from_x, from_h = x >> nn.Linear(inputs, 4 * width), h >> nn.Linear(width, 4 * width, bias=False)
    gates = (from_x + from_h).chunk(4, dim=1)
    i, f, g, o = gates.unpack(4)
    input_gate, forget_gate, candidate, output_gate = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    written, kept = input_gate * candidate, forget_gate * c
    next_c = (written + kept).annotate(description="the cell's memory", fillcolor="#f7f1a0")
    next_h = output_gate * next_c.tanh()
    gm.name_nodes(locals())
    return gm.Graph([x, h, c], {"h": next_h, "c": next_c}, name="LSTM cell")


def render(folder: Path, suffix: str = "svg") -> None:
    torch.manual_seed(0)
    run = three_inputs().run(torch.randn(8, 20), torch.randn(8, 10), torch.randn(8, 10))
    run.backward(torch.randn(8, 10))
    gm.draw(run, folder / f"three_inputs_forward.{suffix}")
    gm.draw(run, folder / f"three_inputs_backward.{suffix}", view="backward")
    gm.draw(lstm_cell(), folder / f"lstm_cell.{suffix}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    parser.add_argument("--format", choices=["svg", "png", "pdf", "dot"], default="svg")
    options = parser.parse_args()
    render(options.folder, options.format)
