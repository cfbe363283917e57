"""An LSTM language model on Python's own manual, with tied embeddings and a state that is carried between batches."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

import graphmod as gm

ROWS, LENGTH, WIDTH = 32, 32, 96


def build() -> gm.Graph:
    text = gm.Input([None], dtype=torch.int64)
    h, c = (gm.Input((1, WIDTH), batch_dim=1) for _ in range(2))  # An LSTM's state has the batch on axis 1.
    embedding, decoder = nn.Embedding(128, WIDTH), nn.Linear(WIDTH, 128)
    embedding.weight = decoder.weight
    hidden, state = gm.apply(nn.LSTM(WIDTH, WIDTH, batch_first=True), text >> embedding, (h, c)).unpack(2)
    scores = hidden >> nn.Dropout(0.1) >> decoder
    gm.name_nodes(locals())
    return gm.Graph([text, h, c], {"scores": scores, "state": state}, name="language_model")


def next_letter(output: dict[str, torch.Tensor], target: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(output["scores"].flatten(0, 1), target.flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    devices = "auto" if torch.accelerator.device_count() else ["cpu", "cpu"]

    letters = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    streams = letters[: len(letters) // ROWS * ROWS].view(ROWS, -1)
    state = (torch.zeros(1, ROWS, WIDTH),) * 2
    model = gm.parallelize(build(), (streams[:, :LENGTH], *state), devices=devices, strategy="data", loss=next_letter)
    print(model.plan)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        start = step * LENGTH % (streams.shape[1] - LENGTH)
        piece = streams[:, start : start + LENGTH + 1]
        optimizer.zero_grad()
        loss, output = model.step(piece[:, :-1], *state, target=piece[:, 1:], return_output=True)
        state = output["state"]
        model.clip_grad_norm_(1.0)
        optimizer.step()
        if step % 50 == 0 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")

    written, state = list(b"The "), (torch.zeros(1, 1, WIDTH),) * 2
    with torch.no_grad():
        for place in range(80):
            output = model.eval()(torch.tensor([[written[place]]]), *state)
            state = output["state"]
            if place == len(written) - 1:
                written.append(int(torch.multinomial((2 * output["scores"][0, 0].cpu()).softmax(0), 1)))
    print(bytes(written))


if __name__ == "__main__":
    main()
