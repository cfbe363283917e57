"""Three inputs, a data-parallel table and two heads: get a gradient for each input, and draw both passes."""

import torch
from torch import nn

import graphmod as gm

devices = "auto" if torch.accelerator.device_count() else ["cpu", "cpu"]

a, b, c = gm.Input(20), gm.Input(10), gm.Input(10)
branches = gm.ParallelTable(nn.Sequential(nn.Linear(20, 10), nn.Linear(10, 10)), nn.Identity(), nn.Identity())
trunk = [a, b, c] >> gm.DataParallelTable(branches, devices=devices)
left = trunk >> gm.NarrowTable(0, 2) >> gm.JoinTable(1) >> nn.Linear(20, 5)
right = trunk >> gm.NarrowTable(1, 2) >> gm.JoinTable(1) >> nn.Linear(20, 5)
gm.name_nodes(locals())
graph = gm.Graph([a, b, c], [left, right] >> gm.JoinTable(1))

inputs = torch.randn(8, 20), torch.randn(8, 10), torch.randn(8, 10)
run = graph.run(*inputs)
for name, grad in zip("abc", run.backward(torch.ones(8, 10)), strict=True):
    print(f"gradInput {name}: {list(grad.shape)}, norm {grad.norm():.3f}")  # That of b sums both heads'.
print(gm.verify(graph, *inputs))

gm.draw(run, "three_inputs.svg", view="both")
print("Wrote three_inputs.svg")
