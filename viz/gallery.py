"""Renders the diagrams in this folder: `python viz/gallery.py`."""

import argparse
from pathlib import Path

import torch
from torch import nn

import graphmod as gm
from graphmod.layers import ConcatTable, JoinTable, NarrowTable, ParallelTable


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(self.up(x).relu())


class Positions(nn.Module):
    """Sinusoids for the places of some tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rates = 1e4 ** -torch.linspace(0, 1, self.width // 2, device=tokens.device)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], 1)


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
    next_c = (kept + written).annotate(description="the cell's memory", fillcolor="#f7f1a0")
    next_h = output_gate * next_c.tanh()
    gm.name_nodes(locals())
    return gm.Graph([x, h, c], {"h": next_h, "c": next_c}, name="LSTM cell")


def u_net() -> gm.Graph:
    def convolve(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU())

    image = gm.Input((3, 256, 256))
    down1 = image >> convolve(3, 64)
    pool1 = down1 >> nn.MaxPool2d(2)
    down2 = pool1 >> convolve(64, 128)
    pool2 = down2 >> nn.MaxPool2d(2)
    bottom = pool2 >> convolve(128, 256)
    grow2 = bottom >> nn.ConvTranspose2d(256, 128, 2, 2)
    join2 = torch.cat([grow2, down2], 1)
    up2 = join2 >> convolve(256, 128)
    grow1 = up2 >> nn.ConvTranspose2d(128, 64, 2, 2)
    join1 = torch.cat([grow1, down1], 1)
    up1 = join1 >> convolve(128, 64)
    mask = up1 >> nn.Conv2d(64, 2, 1)
    gm.name_nodes(locals())
    return gm.Graph(image, mask, name="U-Net")


def transformer(layers: int = 12, width: int = 512) -> gm.Graph:
    tokens = gm.Input(256, dtype=torch.int64, name="tokens")
    hidden = tokens >> nn.Embedding(1000, width)
    for index in range(layers):
        hidden = (hidden >> nn.TransformerEncoderLayer(width, 8, batch_first=True)).annotate(f"layer{index}")
    return gm.Graph(tokens, (hidden >> nn.Linear(width, 1000)).annotate("logits"), name="Transformer")


def encoder_decoder(layers: int = 6, width: int = 512) -> gm.Graph:
    """The model of "Attention Is All You Need", without its masks and dropout."""

    def embed(tokens: gm.Node, name: str) -> gm.Node:
        words = (tokens >> nn.Embedding(1000, width)).annotate(f"{name} embedding")
        return words + (tokens >> Positions(width))

    def attend(x: gm.Node, memory: gm.Node) -> gm.Node:
        attention = gm.apply(nn.MultiheadAttention(width, 8, batch_first=True), x, memory, memory, need_weights=False)
        return (x + attention[0]) >> nn.LayerNorm(width)

    def feed_forward(x: gm.Node) -> gm.Node:
        return (x + (x >> FeedForward(width))) >> nn.LayerNorm(width)

    source, target = (gm.Input(64, dtype=torch.int64, name=name) for name in ("inputs", "outputs"))
    memory, hidden = embed(source, "Input"), embed(target, "Output")
    for _ in range(layers):
        memory = feed_forward(attend(memory, memory))
    for _ in range(layers):
        hidden = feed_forward(attend(attend(hidden, hidden), memory))
    probabilities = (hidden >> nn.Linear(width, 1000)).softmax(-1)
    return gm.Graph([source, target], {"probabilities": probabilities}, name="Transformer")


def gated_mlp(layers: int = 8, width: int = 1024) -> gm.Graph:
    """The feed-forward halves of Llama's blocks."""
    x = hidden = gm.Input((256, width), name="x")
    for layer in range(layers):
        norm = (hidden >> nn.RMSNorm(width)).annotate(f"{layer}.norm")
        gate, up = (
            (norm >> nn.Linear(width, 4 * width, bias=False)).annotate(f"{layer}.{name}") for name in ("gate", "up")
        )
        product = ((gate >> nn.SiLU()).annotate(f"{layer}.silu") * up).annotate(f"{layer}.mul")
        down = (product >> nn.Linear(4 * width, width, bias=False)).annotate(f"{layer}.down")
        hidden = (hidden + down).annotate(f"{layer}.add")
    return gm.Graph(x, hidden, name="Gated MLP")


def ensemble(members: int = 16) -> gm.Graph:
    """Small networks side by side, which run as one."""
    x = gm.Input(32, name="x")
    towers = [nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(members)]
    votes = (x >> ConcatTable(*towers)).annotate("members")
    return gm.Graph(x, (votes >> JoinTable(1)).annotate("joined"), name="Ensemble")


def nan_hunt() -> gm.Run:
    """The loss is finite, but two equal inputs have a distance of zero, where a square root has no slope."""
    anchor, other, encode = gm.Input(16), gm.Input(16), nn.Linear(16, 8)
    first, second = anchor >> encode, other >> encode
    squares = (first - second).square().sum(1)
    distance = squares.sqrt()
    loss = distance.mean()
    gm.name_nodes(locals())
    anchors, others = torch.randn(2, 4, 16)
    others[2] = anchors[2]
    run = gm.Graph([anchor, other], loss).run(anchors, others)
    run.backward()
    return run


def render(folder: Path, suffix: str = "svg") -> None:
    def draw(subject: object, name: str, **options: object) -> None:
        gm.draw(subject, folder / f"{name}.{suffix}", **options)

    torch.manual_seed(0)
    run = three_inputs().run(torch.randn(8, 20), torch.randn(8, 10), torch.randn(8, 10))
    run.backward(torch.randn(8, 10))
    draw(run, "three_inputs_forward")
    draw(run, "three_inputs_backward", view="backward")
    draw(lstm_cell(), "lstm_cell")
    draw(lstm_cell(), "lstm_figure", style="compact", direction="right")
    draw(nan_hunt(), "nan_hunt", view="both")
    draw(gm.parallelize(ensemble(), (torch.empty(8, 32),), devices=["cpu"]), "fused")

    with torch.device("meta"):  # Planning needs neither weights nor the devices.
        segmenter, images = u_net(), torch.empty(32, 3, 256, 256)
        language, tokens = transformer(), torch.empty(64, 256, dtype=torch.int64)
        translator, deeper = encoder_decoder(), transformer(16)
        blocks, rows = gated_mlp(), torch.empty(16, 256, 1024)
    draw(language, "transformer")
    draw(translator, "transformer_figure", style="compact", direction="up")
    plan = gm.plan(
        segmenter, (images,), hardware=gm.Hardware(devices=4, link_bandwidth=1e11), strategy="pipeline", microbatches=8
    )
    draw(segmenter, "u_net_plan", plan=plan, depth=0)
    options = {"loss": nn.MSELoss(), "hardware": gm.Hardware(devices=4), "strategy": "pipeline", "microbatches": 8}
    draw(gm.plan(language, (tokens,), schedule="1f1b", **options), "pipeline_timeline", view="timeline")
    draw(gm.plan(deeper, (tokens,), schedule="zero-bubble", **options), "zero_bubble_timeline", view="timeline")
    ranks = gm.Hardware(devices=4, ranks=True)
    plan = gm.plan(blocks, (rows,), loss=nn.MSELoss(), hardware=ranks, mesh={"shard": 2, "tensor+sequence": 2})
    draw(blocks, "mesh_plan", plan=plan, view="both")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    parser.add_argument("--format", choices=["svg", "png", "pdf", "dot", "html"], default="svg")
    options = parser.parse_args()
    render(options.folder, options.format)
