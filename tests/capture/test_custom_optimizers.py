"""An optimizer that is not torch's is followed, or else said to be unseen."""

import cloudpickle
import pytest
import torch
from pytest import approx  # noqa: PT013

from tests.loops import Net, loader, mse, quiet, train


class Plain:
    def __init__(self, parameters, lr, wait=lambda ms: None):
        self.parameters, self.lr, self.wait = list(parameters), lr, wait

    @torch.no_grad()
    def step(self):
        self.wait(7)
        for parameter in self.parameters:
            parameter -= self.lr * parameter.grad

    def zero_grad(self):
        self.wait(1)
        for parameter in self.parameters:
            parameter.grad = None


class Grouped(Plain):
    """Like fastai's, it makes its `param_groups` when asked."""

    @property
    def param_groups(self):
        return [{"params": self.parameters, "lr": self.lr, "mom": 0.9}]


class Learner:
    def __init__(self, kind, wait):
        self.model = Net()
        self.opt = kind(self.model.parameters(), 0.05, wait)

    def fit(self, batches):
        for i, (x, y) in enumerate(batches):
            mse(self.model, x, y).backward()
            if i % 2:
                self.opt.step()
                self.opt.zero_grad()


@pytest.mark.parametrize("kind", [Plain, Grouped])
def test_its_steps_are_followed_through_accumulation(ticking, kind):
    before = dict(vars(kind))
    with quiet() as run:
        Learner(kind, ticking.wait).fit(loader(8))
    assert run.steps.optimizer_ms.tolist() == approx([8] * 4)
    assert run.steps.lr.tolist() == [0.05] * 4
    assert run.steps.samples.tolist() == [4] * 4
    assert run.meta["ranks"][0]["optimizers"] == [kind.__name__]
    assert not run.meta["ranks"][0].get("notes")
    assert dict(vars(kind)) == before


def test_its_losses_and_norms_are_the_loops_own():
    model = Net()
    with quiet() as run:
        losses, norms = train(model, loader(5), Plain(model.parameters(), 0.05))
    assert run.steps.loss.tolist() == approx(losses)
    assert run.steps.grad_norm.tolist() == approx(norms)


def test_a_wrapper_of_torchs_optimizer_is_not_a_second_one():
    class Scheduled:
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups

        def step(self):
            self.param_groups[0]["lr"] /= 2
            self.inner.step()

        def zero_grad(self):
            self.inner.zero_grad()

    model = Net()
    with quiet() as run:
        train(model, loader(2), Scheduled(torch.optim.SGD(model.parameters(), lr=0.5)))
    assert run.steps.lr.tolist() == [0.25, 0.125]


def test_updates_by_hand_are_missing_and_not_zero():
    model = Net()
    with quiet() as run:
        for x, y in loader(3):
            model.zero_grad()
            mse(model, x, y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.05 * parameter.grad
    assert run.steps[["optimizer_ms", "lr"]].isna().all().all()
    assert run.steps[run.phases].sum(axis=1).tolist() == approx(run.steps.step_ms.tolist())
    assert "No optimizer step was seen" in str(run)


def test_a_notebooks_own_optimizer_can_be_pickled_by_value_while_it_is_followed():
    class ByHand:
        def __init__(self, parameters):
            self.parameters, self.lr = list(parameters), 0.5

        def step(self):
            return "stepped"

        def zero_grad(self):
            pass

    model = torch.nn.Linear(4, 1)
    optimizer = ByHand(model.parameters())
    with quiet() as run:
        for _ in range(3):
            model(torch.ones(4)).backward()
            optimizer.step()
            pickled = cloudpickle.dumps(optimizer)
    assert run.steps.lr.tolist() == [0.5] * 3
    assert b"nbtrain." not in pickled
    assert cloudpickle.loads(pickled).step() == "stepped"
