"""Hugging Face's Trainer, Lightning and Accelerate, unchanged, agree with their own logs."""

import pytest
import torch
from pytest import approx  # noqa: PT013

from tests.loops import Net, Points, loader, mse, quiet

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning:(torch|lightning)")]


def sensible(run, evaluated=()):
    steps = run.steps
    assert (steps[["forward_ms", "backward_ms", "optimizer_ms"]] > 0).all().all()
    assert steps.data_ms.sum() > 0
    assert steps.index[steps.eval_ms > 0].tolist() == list(evaluated)
    assert steps[run.phases].sum(axis=1).tolist() == approx(steps.step_ms.tolist())
    assert not run.meta["ranks"][0].get("notes")


@pytest.fixture
def _fresh_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize(("accumulation", "checkpointing"), [(1, False), (3, True)])
def test_hugging_face_trainer(tmp_path, accumulation, checkpointing):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=99, bos_token_id=0, eos_token_id=0)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (16, 12))]
    arguments = TrainingArguments(
        tmp_path,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        gradient_checkpointing=checkpointing,
        max_grad_norm=0.5,
        warmup_steps=2,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, eval_dataset=texts[:10])
    with quiet() as run:
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    count = trainer.state.global_step
    assert len(run.steps) == count == len(logs)
    for ours, theirs in {"loss": "loss", "grad_norm": "grad_norm", "lr": "learning_rate"}.items():
        assert run.steps[ours].tolist() == approx([entry[theirs] for entry in logs], rel=1e-4), ours
    assert run.steps.samples.sum() == 32
    assert "transformer.h.1.mlp.c_fc.weight" in set(run.grad_norms.layer)
    sensible(run, evaluated=[count // 2 - 1, count - 1])


@pytest.mark.parametrize(("accumulation", "precision"), [(1, "32-true"), (2, "32-true"), (1, "bf16-mixed")])
def test_lightning(tmp_path, accumulation, precision):
    import lightning
    from lightning.pytorch.utilities import grad_norm
    from torchmetrics import MeanSquaredError

    losses, norms, rates = [], [], []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.error = Net(), MeanSquaredError()

        def training_step(self, batch, index):
            prediction = self.net(batch[0]).float()
            self.error(prediction, batch[1])
            loss = (prediction - batch[1]).square().mean()
            losses.append(loss.item() / accumulation)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", mse(self.net, *batch))

        def on_before_optimizer_step(self, optimizer):
            norms.append(grad_norm(self, 2)["grad_2.0_norm_total"].item())
            rates.append(optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    trainer = lightning.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=2,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=0.1,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    with quiet() as run:
        trainer.fit(Task(), loader(6), loader(3))
    count = trainer.global_step
    assert len(run.steps) == count == 12 // accumulation
    assert run.steps.loss.tolist() == approx(torch.tensor(losses).view(count, -1).sum(1).tolist(), rel=1e-5)
    assert run.steps.grad_norm.tolist() == approx(norms, rel=1e-5)
    assert run.steps.lr.tolist() == rates
    assert set(run.grad_norms.layer) == {name for name, _ in Net().named_parameters()}
    sensible(run, evaluated=[count // 2 - 1, count - 1])


def accelerate_loop(accumulation):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    batches = torch.utils.data.DataLoader(Points(24), batch_size=2)
    model, optimizer, scheduler, batches, held_out = accelerator.prepare(
        model, optimizer, scheduler, batches, loader(4)
    )
    logs, total = {"loss": [], "grad_norm": [], "lr": []}, 0.0
    for _ in range(2):
        for batch in batches:
            with accelerator.accumulate(model):
                loss = mse(model, *batch)
                accelerator.backward(loss)
                total += loss.item() / accumulation
                if accelerator.sync_gradients:
                    logs["grad_norm"].append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                    logs["loss"].append(total)
                    logs["lr"].append(scheduler.get_last_lr()[0])
                    total = 0.0
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        with torch.no_grad():
            for batch in held_out:
                accelerator.gather_for_metrics(model(batch[0]))
    return logs


@pytest.mark.usefixtures("_fresh_accelerate")
@pytest.mark.parametrize("accumulation", [1, 5])
def test_accelerate(accumulation):
    with quiet() as run:
        logs = accelerate_loop(accumulation)
    for name, values in logs.items():
        assert run.steps[name].tolist() == approx(values, rel=1e-5), name
    sensible(run, evaluated=[len(run.steps) // 2 - 1, len(run.steps) - 1])


@pytest.mark.kernel
def test_accelerate_on_two_ranks(kernel, request):
    kernel.ok(f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})")
    kernel.ok(f"from {__name__} import accelerate_loop")
    kernel.ok("%%ranks 2 -o job\naccelerate_loop(2)")
    logs = kernel.value("job.results")
    assert logs[0]["loss"] != logs[1]["loss"]
    assert logs[0]["grad_norm"] == logs[1]["grad_norm"]
    for rank, theirs in enumerate(logs):
        ours = kernel.value(f"job.run.steps.query('rank == {rank}')[{list(theirs)}].to_dict('list')")
        assert len(ours["loss"]) == 6
        for name, values in theirs.items():
            assert ours[name] == approx(values, rel=1e-5), name
    kinds = kernel.value("[finding.kind for finding in job.run.findings]")
    assert not {"no_gradient_sync", "unsharded_data"} & set(kinds)


@pytest.mark.usefixtures("_fresh_accelerate")
def test_accelerates_mixed_precision_is_not_called_float32():
    from accelerate import Accelerator

    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(torch.nn.Linear(4, 1))
    with quiet() as run:
        model(torch.ones(2, 4)).sum().backward()
    assert run.meta["ranks"][0]["models"][0]["autocast"] == "bfloat16"
