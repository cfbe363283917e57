"""A U-Net that finds discs, pipelined over devices. Each skip goes straight to the stage that reads it."""

import argparse

import torch
from torch import nn

import graphmod as gm

SIZE = 32


def block(inputs: int, outputs: int) -> nn.Sequential:
    """GroupNorm keeps to its rows. BatchNorm would need the whole batch at once, and so rule out micro-batches."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.ReLU())


def build(widths: tuple[int, ...] = (8, 16, 32)) -> gm.Graph:
    image = gm.Input((1, SIZE, SIZE), name="image")
    x, skips = image, []
    for level, width in enumerate(widths):
        x = x >> nn.MaxPool2d(2) if level else x
        skips.append(x := (x >> block(x.shape[1], width)).annotate(f"down{level}"))
    for level, skip in reversed(list(enumerate(skips[:-1]))):
        x = torch.cat([x >> nn.Upsample(scale_factor=2), skip], 1)
        x = (x >> block(x.shape[1], widths[level])).annotate(f"up{level}")
    return gm.Graph(image, (x >> nn.Conv2d(widths[0], 1, 1)).annotate("mask"), name="unet")


def discs(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy pictures of one disc each, and where it is."""
    y, x, radius = torch.rand(3, rows, 1, 1, 1)
    grid = torch.linspace(0, 1, SIZE)
    mask = ((grid[:, None] - y) ** 2 + (grid - x) ** 2 < (0.15 + 0.2 * radius) ** 2).float()
    return mask + torch.randn_like(mask), mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    devices = "auto" if torch.accelerator.device_count() > 1 else ["cpu"] * 3

    options = {"strategy": "pipeline", "microbatches": 4, "loss": nn.BCEWithLogitsLoss()}
    model = gm.parallelize(build(), discs(16)[:1], devices=devices, **options)
    print(model.plan)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(steps):
        images, masks = discs(16)
        optimizer.zero_grad()
        loss = model.step(images, target=masks)
        optimizer.step()
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")
    print(gm.verify(model, discs(5)[0]))
    gm.draw(model, "unet.svg")
    gm.draw(model.plan, "unet_timeline.svg", view="timeline")
    print("Wrote unet.svg and unet_timeline.svg")


if __name__ == "__main__":
    main()
