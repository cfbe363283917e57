"""Train a branched graph with three inputs on handwritten digits, on every GPU or else on two CPU workers."""

import argparse
import copy
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm

import graphmod as gm

BATCH = 128


def build() -> gm.Graph:
    """One branch convolves the image, and two read how much ink there is in each row and in each column."""
    image, rows, columns = gm.Input((1, 8, 8)), gm.Input(8), gm.Input(8)
    fine = image >> nn.Sequential(nn.Conv2d(1, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU())
    coarse = fine >> nn.Sequential(nn.Conv2d(24, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU(), nn.MaxPool2d(2))
    strokes = coarse.flatten(1) >> nn.LazyLinear(96)
    ink = [rows, columns] >> gm.ParallelTable(nn.Linear(8, 16), nn.Linear(8, 16)) >> gm.JoinTable(1)
    scores = ([strokes, ink] >> gm.JoinTable(1)).relu() >> nn.LazyLinear(10)
    gm.name_nodes(locals())
    return gm.Graph([image, rows, columns], scores, name="digits")


def inputs_of(images: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return images[:, None], images.mean(2), images.mean(1)


def gradient_gap(graph: gm.Graph, devices: str | list[str], images: torch.Tensor, labels: torch.Tensor) -> float:
    """The largest difference between a parameter's gradient over `devices` and on the CPU alone, in float64."""
    alone, inputs = copy.deepcopy(graph).cpu().double(), inputs_of(images.double())
    alone.zero_grad()
    spread = gm.parallelize(copy.deepcopy(alone), devices=devices, loss=nn.CrossEntropyLoss())
    spread.step(*inputs, target=labels)
    nn.functional.cross_entropy(alone(*inputs), labels).backward()
    pairs = zip(spread.parameters(), alone.parameters(), strict=True)
    return max((ours.grad.cpu() - theirs.grad).abs().max().item() for ours, theirs in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="the folder for the diagrams")
    options = parser.parse_args()
    torch.manual_seed(0)
    devices = "auto" if torch.accelerator.is_available() and torch.accelerator.device_count() else ["cpu", "cpu"]
    if devices != "auto":
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))  # Each worker takes half of the cores.

    digits = load_digits()
    parts = train_test_split(
        digits.images.astype("float32") / 16, digits.target, stratify=digits.target, random_state=0
    )
    images, test_images, labels, test_labels = map(torch.as_tensor, parts)

    graph, example = build(), inputs_of(images[:BATCH])
    model = gm.parallelize(graph, example, devices=devices, loss=nn.CrossEntropyLoss(), example_target=labels[:BATCH])
    print(model.plan, end="\n\n")

    batches = [rows for _ in range(options.epochs) for rows in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=len(batches))
    for rows in (progress := tqdm(batches, "Training")):
        optimizer.zero_grad()
        loss = model.step(*inputs_of(images[rows]), target=labels[rows])
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    gap = gradient_gap(graph, devices, images[:BATCH], labels[:BATCH])
    with torch.no_grad():
        right = model.eval()(*inputs_of(test_images)).argmax(1).cpu() == test_labels
    print(f"\nAccuracy on {len(right)} held-out digits: {right.float().mean():.1%}")
    print(f"Largest difference from one device's gradients, in float64: {gap:.1e}")

    run = model.run(*example)
    run.backward((run.output.softmax(1).cpu() - nn.functional.one_hot(labels[:BATCH], 10)).detach() / BATCH)
    options.output.mkdir(parents=True, exist_ok=True)
    for view in ("forward", "backward"):
        gm.draw(run, path := options.output / f"{view}.svg", view=view)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
