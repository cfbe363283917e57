"""Two towers learn to match two views of one thing. They run split, and the contrastive loss sees the whole batch."""

import argparse

import torch
from torch import nn
from torch.nn import functional

import graphmod as gm


def contrastive(images: torch.Tensor, texts: torch.Tensor, log_scale: torch.Tensor) -> torch.Tensor:
    """Every other row of the batch is a negative. graphmod sees that this pairs rows, and runs it whole."""
    scores = images @ texts.T * log_scale.exp()
    right = torch.arange(len(scores), device=scores.device)
    return (functional.cross_entropy(scores, right) + functional.cross_entropy(scores.T, right)) / 2


def build() -> gm.Graph:
    def tower(x: gm.Node) -> gm.Node:
        return functional.normalize(x >> nn.Sequential(nn.Linear(x.shape[1], 64), nn.GELU(), nn.Linear(64, 16)), dim=1)

    image, text = gm.Input(48), gm.Input(24)
    image_code, text_code = tower(image), tower(text)
    loss = gm.apply(contrastive, image_code, text_code, nn.Parameter(torch.tensor(2.0)))
    gm.name_nodes(locals())
    return gm.Graph([image, text], loss, name="two_towers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    devices = "auto" if torch.accelerator.device_count() else ["cpu", "cpu"]
    mixes = torch.randn(8, 48), torch.randn(8, 24)

    def views(rows: int) -> tuple[torch.Tensor, ...]:
        things = torch.randn(rows, 8)
        return tuple((things @ mix).tanh() + 0.1 * torch.randn(rows, mix.shape[1]) for mix in mixes)

    model = gm.parallelize(build(), views(128), devices=devices, strategy="data")
    print(model.plan)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss = model.step(*views(128))  # With no loss in the plan, the graph's output is the loss.
        optimizer.step()
        if step % 40 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")
    print(gm.verify(model, *views(9)))


if __name__ == "__main__":
    main()
