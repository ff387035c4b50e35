"""Real training loops with no fault get no warning, however loaded the machine is."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbtrain
from tests.analysis.reading import warnings_of

CLASSES = 4


class Sequence(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(CLASSES, 32), body, nn.Linear(32, CLASSES)

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden)[:, -1])


def mlp():
    x = torch.randn(400, 64)
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, CLASSES)]
    return nn.Sequential(*layers), x, x[:, :CLASSES].argmax(1)


def cnn():
    x = torch.randn(400, 3, 12, 12)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(200, CLASSES)), x, x[:, 0, 5, :CLASSES].argmax(1)


def transformer():
    tokens = torch.randint(CLASSES, (400, 10))
    return Sequence(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)), tokens, tokens[:, -1]


def lstm():
    tokens = torch.randint(CLASSES, (400, 10))
    return Sequence(nn.LSTM(32, 32, batch_first=True)), tokens, tokens[:, -3]


def train(make, *, accumulation=1, validation=False, warmup=1, epochs=4, seed=0):
    torch.manual_seed(seed)
    model, x, y = make()
    loader = DataLoader(TensorDataset(x[:330], y[:330]), 16, shuffle=True)
    held_out = DataLoader(TensorDataset(x[330:], y[330:]), 32)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / warmup, 1))
    losses = []
    with nbtrain.profile(live=False, report=False) as run:
        for _ in range(epochs):
            model.train()
            for index, (inputs, labels) in enumerate(loader, 1):
                loss = nn.functional.cross_entropy(model(inputs), labels)
                (loss / accumulation).backward()
                losses.append(loss.item())
                if index % accumulation == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
            if validation:
                model.eval()
                with torch.no_grad():
                    right = sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in held_out)
                nbtrain.log(accuracy=right / 70)
    assert sum(losses[-10:]) < sum(losses[:10])
    return run


@pytest.mark.parametrize("make", [mlp, cnn, transformer, lstm])
@pytest.mark.parametrize(
    "options",
    [{}, {"accumulation": 3}, {"validation": True, "warmup": 20}],
    ids=["plain", "accumulation", "validation and warm-up"],
)
def test_a_healthy_loop_gets_no_warning(make, options):
    run = train(make, **options)
    assert len(run.steps) == 84 // options.get("accumulation", 1)
    assert warnings_of(run) == []


def test_a_model_of_plain_tensors_is_not_blamed_for_its_forward_pass():
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    with nbtrain.profile(live=False, report=False) as run:
        for _ in range(12):
            time.sleep(0.02)
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    assert warnings_of(run) == []
