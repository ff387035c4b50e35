"""Silent bugs are found under Lightning and Trainer too, and their correct twins draw no warning."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.frameworks.test_unchanged_trainers import _fresh_accelerate  # noqa: F401
from tests.learning.programs import Setup, about_learning, sgd
from tests.loops import quiet

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def warnings_in(run):
    return [finding for finding in about_learning(run) if finding.severity != "info"]


@pytest.mark.parametrize("bug", [None, "gradients_not_cleared", "not_optimized", "suspect_loss", "eval_mode"])
def test_lightning(bug, tmp_path):
    lightning = pytest.importorskip("lightning")
    s = Setup()

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = s.model, bug != "gradients_not_cleared"

        def training_step(self, batch, index):
            out = self.net(batch[0])
            loss = functional.cross_entropy(out.softmax(1) if bug == "suspect_loss" else out, batch[1])
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)
            return self.optimizers().step()

        def validation_step(self, batch, index):
            self.net(batch[0])

        def on_train_epoch_end(self):
            if bug == "eval_mode":
                self.eval()

        def configure_optimizers(self):
            optimizer = sgd(self)
            if bug == "not_optimized":
                self.net[4] = nn.Linear(16, 3)
            return optimizer

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    accumulate = 1 if bug == "gradients_not_cleared" else 2
    trainer = lightning.Trainer(
        max_epochs=3, accumulate_grad_batches=accumulate, accelerator="cpu", **options
    )
    with quiet() as run:
        trainer.fit(Task(), s.loader, s.held_out)
    assert [finding.kind for finding in warnings_in(run)[:1]] == ([bug] if bug else [])


@pytest.mark.parametrize("bug", [None, "suspect_loss", "non_finite"])
@pytest.mark.usefixtures("_fresh_accelerate")
def test_trainer(bug, tmp_path):
    transformers = pytest.importorskip("transformers")
    s = Setup()
    s.x[77, 0] = math.nan if bug == "non_finite" else 0

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = s.model

        def forward(self, x, labels):
            out = self.net(x)
            return {
                "loss": functional.cross_entropy(out.softmax(1) if bug == "suspect_loss" else out, labels)
            }

    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        warmup_steps=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    rows = [{"x": x, "labels": y} for x, y in zip(s.x, s.y, strict=True)]
    trainer = transformers.Trainer(Classifier(), arguments, train_dataset=rows)
    with quiet() as run, torch.random.fork_rng():
        trainer.train()
    found = warnings_in(run)
    assert [finding.kind for finding in found[:1]] == ([bug] if bug else [])
    if bug == "non_finite":
        assert 77 in found[0].evidence["batch_indices"]
