"""Fine-tune distilgpt2 on Python's own manual, cut over two ranks. Stop halfway, resume, and compare with one device.

It needs `pip install transformers`, and downloads 350 MB unless --model names a folder.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphmod as gm


def pretrained(name: str) -> nn.Module:
    """With dropout off, since its masks are the one thing that depends on the plan."""
    return AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def next_token(output: dict[str, torch.Tensor], tokens: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output["logits"][:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train_partitioned(options: argparse.Namespace, batches: torch.Tensor, resume: bool) -> list[float]:
    """Runs on each rank. It trains until `batches` end, and returns the loss of every step since the very first."""
    net = pretrained(options.model)
    model = gm.parallelize(net, batches[0], strategy="pipeline", loss=next_token, example_target=batches[0])
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    losses = gm.load_checkpoint(options.output / "checkpoint", model, optimizer)["losses"] if resume else []
    held = sum(getattr(weight, "piece", weight).numel() for weight in model.parameters())
    print(f"Rank {torch.distributed.get_rank()} holds {held:,} weights, and starts at step {len(losses)}", flush=True)
    for tokens in batches[len(losses) :]:
        optimizer.zero_grad()
        losses.append(model.step(tokens, target=tokens).item())
        optimizer.step()
    gm.save_checkpoint(options.output / "checkpoint", model, optimizer, losses=losses)
    return losses


def train_plain(options: argparse.Namespace, batches: torch.Tensor, device: str) -> list[float]:
    model, losses = pretrained(options.model).to(device), []
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    for tokens in batches.to(device):
        optimizer.zero_grad()
        (loss := next_token(model(tokens), tokens)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def plot(path: Path, plain: list[float], partitioned: list[float]) -> None:
    low, high = min(plain + partitioned), max(plain + partitioned)

    def points(losses: list[float]) -> list[tuple[float, float]]:
        return [(60 + 480 * i / (len(losses) - 1), 230 - 190 * (y - low) / (high - low)) for i, y in enumerate(losses)]

    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points(plain))
    dots = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="#d55e00"/>' for x, y in points(partitioned))
    path.write_text(f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 570 270" width="570"
 font-family="sans-serif" font-size="12"><rect width="570" height="270" fill="white"/>
<path d="M50 30V240H550" fill="none" stroke="gray"/>
<polyline points="{line}" fill="none" stroke="#0072b2" stroke-width="2"/>{dots}
<text x="12" y="20">loss</text><text x="12" y="44">{high:.2f}</text><text x="12" y="234">{low:.2f}</text>
<text x="56" y="258">1</text><text x="290" y="258">step</text><text x="532" y="258">{len(plain)}</text>
<text x="170" y="20" fill="#0072b2">line: one device</text>
<text x="310" y="20" fill="#d55e00">dots: two ranks, resumed halfway</text></svg>
""")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name on Hugging Face, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=64, help="tokens in each of a batch's four rows")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="for the checkpoint and the curves")
    options = parser.parse_args()
    torch.manual_seed(0)
    devices = ["cuda:0", "cuda:1"] if torch.cuda.device_count() > 1 else ["cpu", "cpu"]

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = tokens.unfold(0, options.length, options.length)
    batches = rows[torch.randint(len(rows), (options.steps, 4))]

    gm.launch(train_partitioned, options, batches[: options.steps // 2], False, devices=devices)
    partitioned = gm.launch(train_partitioned, options, batches, True, devices=devices)
    plain = train_plain(options, batches, devices[0])
    print("step  one device  two ranks")
    for step, (one, two) in enumerate(zip(plain, partitioned, strict=True), 1):
        print(f"{step:4}  {one:10.6f}  {two:9.6f}")
    print(f"Largest difference: {max(abs(one - two) for one, two in zip(plain, partitioned, strict=True)):.1e}")
    plot(options.output / "losses.svg", plain, partitioned)


if __name__ == "__main__":
    main()
