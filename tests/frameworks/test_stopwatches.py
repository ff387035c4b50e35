"""Real programs, each with a stopwatch of its own around its parts: the breakdown agrees with it."""

import functools
import time
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.capture.test_custom_optimizers import Grouped
from tests.loops import quiet

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:(torch|lightning)")]

TOLERANCE = 0.05  # of the wall time
TRAINING = ("data", "forward", "backward", "optimizer")


class Stopwatch(Counter):
    """Milliseconds by name."""

    @contextmanager
    def __call__(self, name):
        began = time.perf_counter()
        try:
            yield
        finally:
            self[name] += (time.perf_counter() - began) * 1e3

    def wrap(self, owner, method, name):
        original = getattr(owner, method)

        @functools.wraps(original)
        def timed(*args, **named):
            with self(name):
                return original(*args, **named)

        setattr(owner, method, timed)

    def iterate(self, name, items):
        with self(name):
            iterator = iter(items)
        while True:
            with self(name):
                item = next(iterator, None)
            if item is None:
                return
            yield item


def assert_agrees(run, watch):
    """A name is a part, several parts joined by "+", or a function that the breakdown must name."""
    rows = run.breakdown
    assert rows.total_ms.sum() == pytest.approx(run.wall_ms, rel=1e-3)
    # The stopwatches also count nbtrain's own work, and the phases' warm-up, which the breakdown has apart.
    overhead_ms, warmup_ms = (rows.total_ms[rows.part == part].sum() for part in ("overhead", "warmup"))
    for name, ms in watch.items():
        chosen = rows.part.isin(name.split("+")) | rows.location.fillna("").str.startswith(f"{name} (")
        slack = overhead_ms + (warmup_ms if set(name.split("+")) & set(TRAINING) else 0.0)
        found, reach = rows.total_ms[chosen].sum(), TOLERANCE * run.wall_ms
        assert ms - slack - reach <= found <= ms + reach, f"{name}: {ms:.0f} ms by the stopwatch\n{run}"
        assert found > 0, f"{name}\n{run}"


def network(width=384):
    return nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4)
    )


def points(count):
    x = torch.randn(count, 64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :4].argmax(1))


def train_on(x, y, model, optimizer, watch):
    with watch("forward"):
        output = model(x)
    loss = cross_entropy(output, y)
    with watch("backward"):
        loss.backward()
    with watch("optimizer"):
        optimizer.step()
        optimizer.zero_grad()


def validate(model, loader):
    model.eval()
    with torch.no_grad():
        right = sum((model(x).argmax(1) == y).sum().item() for x, y in loader)
    model.train()
    return right / len(loader.dataset)


def test_an_epoch_loop_with_validation_and_saving(tmp_path):
    model, watch, history = network(), Stopwatch(), torch.zeros(12_000_000)
    optimizer = torch.optim.AdamW(model.parameters())
    train, held_out = DataLoader(points(2560), 128, shuffle=True), DataLoader(points(12_800), 128)
    with quiet() as run:
        for _ in range(4):
            for x, y in watch.iterate("data", train):
                train_on(x, y, model, optimizer, watch)
            with watch("eval"):
                validate(model, held_out)
            with watch("checkpoint"):
                torch.save({"model": model.state_dict(), "history": history}, tmp_path / "last.pt")
    assert_agrees(run, watch)
    assert run.breakdown.groupby("part")["count"].sum()[["eval", "checkpoint"]].tolist() == [4, 4]
    assert run.breakdown.query("part == 'eval'").location.iloc[0].startswith("validate (test_stopwatches.py")


def test_a_loop_with_a_hand_written_get_batch():
    model, watch, (inputs, labels) = network(), Stopwatch(), points(4096).tensors
    optimizer = torch.optim.AdamW(model.parameters())

    def get_batch():
        rows = torch.randint(len(inputs), (128,)).tolist()
        time.sleep(0.012)
        return torch.stack([inputs[row] for row in rows]), labels[rows]

    with quiet() as run:
        for _ in range(120):
            with watch("get_batch"):
                x, y = get_batch()
            train_on(x, y, model, optimizer, watch)
    assert_agrees(run, watch)
    assert "data" not in set(run.breakdown.part)
    (finding,) = (each for each in run.findings if each.kind == "other_heavy")
    assert finding.location.startswith("get_batch (test_stopwatches.py")


def test_k_folds():
    watch, data = Stopwatch(), points(3840)
    with quiet() as run:
        for fold, width in enumerate((32, 768, 128)):
            model = network(width)
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            rows = [[row for row in range(len(data)) if (row % 3 == fold) == held] for held in (False, True)]
            train, held_out = (DataLoader(Subset(data, each), 128) for each in rows)
            for _ in range(2):
                for x, y in watch.iterate("data", train):
                    train_on(x, y, model, optimizer, watch)
            with watch("eval"):
                validate(model, held_out)
    assert_agrees(run, watch)
    stages = run.summary()["stages"]
    assert [each["steps"] for each in stages] == [40, 40, 40]
    assert [each["parameters"] for each in stages] == [3268, 643_588, 25_348]
    assert stages[0]["step_ms"] < stages[1]["step_ms"] > stages[2]["step_ms"]


def test_an_optimizer_of_its_own_kind():
    model, watch = network(), Stopwatch()
    optimizer = Grouped(model.parameters(), 0.05, wait=lambda ms: time.sleep(ms / 1e3))
    with quiet() as run:
        for x, y in watch.iterate("data", DataLoader(points(12_800), 128)):
            train_on(x, y, model, optimizer, watch)
    assert_agrees(run, watch)
    assert run.steps.lr.tolist() == [0.05] * 100


@pytest.mark.frameworks
def test_generation():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=2, n_head=4, n_embd=256, vocab_size=1000, bos_token_id=0, eos_token_id=0)
    model, watch, prompt, starts = (
        GPT2LMHeadModel(config).eval(),
        Stopwatch(),
        torch.randint(1, 1000, (1, 900)),
        [],
    )
    watch.wrap(model, "forward", "forward")
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter() * 1e3))
    with quiet() as run:
        for _ in range(3):
            model.generate(prompt, max_new_tokens=20, min_new_tokens=20, pad_token_id=0)
    assert_agrees(run, watch)
    between, summary = torch.tensor(starts, dtype=torch.float64).view(3, 20).diff(), run.summary()
    assert summary["first_token_ms"] == pytest.approx(between[:, 0].median().item(), rel=0.3)
    assert summary["token_ms"] == pytest.approx(between[:, 1:].median().item(), rel=0.3)
    slow = [step for each in run.findings if each.kind == "slow_steps" for step in each.evidence["steps"]]
    assert not {0, 20, 40} & set(slow)
    assert "3 prefills" in " ".join(str(run).split())


@pytest.mark.frameworks
def test_hugging_face_trainer(tmp_path):
    from accelerate.state import AcceleratorState, GradientState
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(n_layer=1, n_head=4, n_embd=128, vocab_size=10_000, bos_token_id=0, eos_token_id=0)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (120, 8))]
    every = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5}
    arguments = TrainingArguments(
        tmp_path,
        use_cpu=True,
        max_steps=25,
        per_device_train_batch_size=4,
        report_to=[],
        disable_tqdm=True,
        **every,
    )
    trainer, watch = (
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, eval_dataset=texts),
        Stopwatch(),
    )
    watch.wrap(trainer, "training_step", "forward+backward")
    watch.wrap(trainer, "evaluate", "eval")
    watch.wrap(trainer, "_save_checkpoint", "checkpoint")
    try:
        with quiet() as run:
            trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert_agrees(run, watch)
    assert run.breakdown.groupby("part")["count"].sum()[["eval", "checkpoint"]].tolist() == [5, 5]


@pytest.mark.frameworks
def test_lightning(tmp_path):
    import lightning

    watch = Stopwatch()

    def costly_loss(output, y):
        time.sleep(0.02)
        return cross_entropy(output, y)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.register_buffer("history", torch.zeros(12_000_000))

        def training_step(self, batch):
            with watch("forward"):
                output = self.network(batch[0])
            with watch("costly_loss"):
                return costly_loss(output, batch[1])

        def backward(self, loss):
            with watch("backward"):
                loss.backward()

        def validation_step(self, batch):
            self.log("val_loss", cross_entropy(self.network(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    silent = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", default_root_dir=tmp_path, **silent)
    watch.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", "eval")
    watch.wrap(trainer, "save_checkpoint", "checkpoint")
    with quiet() as run:
        trainer.fit(Classifier(), DataLoader(points(640), 32), DataLoader(points(5120), 64))
    assert_agrees(run, watch)
    assert "batches of 32" in str(run)


@pytest.mark.frameworks
def test_ppo_from_stable_baselines3():
    from stable_baselines3 import PPO

    agent, watch = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=4, seed=0, device="cpu"), Stopwatch()
    watch.wrap(agent, "collect_rollouts", "collect_rollouts")
    with quiet() as run:
        agent.learn(1536)
    assert_agrees(run, watch)
    assert "eval" not in set(run.breakdown.part)
    assert str(run).splitlines()[1].endswith("· ActorCriticPolicy, 9,155 parameters")
    (finding,) = (each for each in run.findings if each.kind == "other_heavy")
    assert finding.location.startswith("collect_rollouts (stable_baselines3/")
    trained_per_second = 4 * 1536 / run.wall_ms * 1e3
    assert run.summary()["samples_per_second"] == pytest.approx(trained_per_second, rel=0.25)


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "options", "updates"),
    [
        ("PPO", {"n_steps": 16, "batch_size": 8, "n_epochs": 3}, 24),
        ("A2C", {}, 12),
        ("DQN", {"learning_starts": 20}, 10),
    ],
)
def test_stable_baselines3_has_a_total(kind, options, updates):
    import stable_baselines3

    agent = getattr(stable_baselines3, kind)("MlpPolicy", "CartPole-v1", device="cpu", **options)
    with quiet() as run:
        agent.learn(60)
    assert run.total_steps == len(run.steps) == updates
