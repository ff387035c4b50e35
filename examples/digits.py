"""Trains a small CNN on scikit-learn's digits under nbtrain, prints the report and writes it as HTML.

python examples/digits.py [report.html]
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import nbtrain

EPOCHS = 12


def main(page: Path) -> None:
    torch.manual_seed(0)
    device = nbtrain.distributed.device()
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    training, held_out = random_split(TensorDataset(images, torch.tensor(labels)), [1500, 297])
    batches = DataLoader(training, batch_size=50, shuffle=True)

    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 10)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=EPOCHS * len(batches))

    with nbtrain.profile("digits") as run:
        for _ in range(EPOCHS):
            for x, y in batches:
                with nbtrain.region("augment"):
                    noisy = x.to(device) + 0.1 * torch.randn(x.shape, device=device)
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(noisy), y.to(device)).backward()
                optimizer.step()
                scheduler.step()
            with torch.no_grad():
                for x, y in DataLoader(held_out, batch_size=99):
                    nbtrain.log(val_accuracy=(model(x.to(device)).argmax(1) == y.to(device)).float().mean())

    page.parent.mkdir(parents=True, exist_ok=True)
    print(f"\nThe report with its charts: {run.to_html(page)}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "digits.html"))
