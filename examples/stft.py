"""Take noise out of tones with a complex-valued network between an STFT and its inverse, with the batch split."""

import argparse

import torch
from torch import nn

import graphmod as gm

SAMPLES, WINDOW = 1024, 64


def build() -> gm.Graph:
    signal, window = gm.Input(SAMPLES), torch.hann_window(WINDOW)
    spectrum = torch.stft(signal, WINDOW, window=window, return_complex=True)
    features = spectrum.unsqueeze(1) >> nn.Conv2d(1, 8, (3, 5), padding=(1, 2), dtype=torch.complex64)
    gates = (features.abs() >> nn.Conv2d(8, 8, 1)).sigmoid()
    cleaned = (features * gates) >> nn.Conv2d(8, 1, 1, dtype=torch.complex64)
    output = torch.istft(cleaned[:, 0], WINDOW, window=window, length=SAMPLES)
    gm.name_nodes(locals())
    return gm.Graph(signal, output, name="denoiser")


def tones(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy tones, and the clean ones."""
    clean = torch.sin(torch.rand(rows, 1) * 0.6 * torch.arange(SAMPLES) + 6.3 * torch.rand(rows, 1))
    return clean + 0.7 * torch.randn_like(clean), clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    devices = "auto" if torch.accelerator.device_count() else ["cpu", "cpu"]

    model = gm.parallelize(build(), tones(16)[:1], devices=devices, strategy="data", loss=nn.MSELoss())
    print(model.plan)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(steps):
        noisy, clean = tones(16)
        optimizer.zero_grad()
        loss = model.step(noisy, target=clean)
        optimizer.step()
        if step % 25 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")
    print(gm.verify(model, tones(5)[0]))


if __name__ == "__main__":
    main()
