"""Correct loops of many shapes draw no warning."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.learning.programs import classifier, findings_from, sgd

LOOPS = []


def healthy(loop):
    LOOPS.append(loop)
    return loop


def update(optimizer, loss, **options):
    optimizer.zero_grad()
    loss.backward(**options)
    optimizer.step()


@healthy
def with_validation(s):
    for _ in range(4):
        s.model.train()
        s.train(1)
        s.model.eval()
        with torch.no_grad():
            sum(s.loss(x, y) for x, y in s.held_out)


@healthy
def accumulation(s):
    for i, (x, y) in enumerate(s.batches(4)):
        s.loss(x, y).backward()
        if i % 4 == 3:
            s.optimizer.step()
            s.optimizer.zero_grad(set_to_none=False)


@healthy
def a_whole_epoch_in_one_update(s):
    for _ in range(5):
        s.optimizer.zero_grad()
        for x, y in s.loader:
            s.loss(x, y).backward()
        s.optimizer.step()


@healthy
def stopped_before_the_first_update(s):
    optimizer = s.optimizer
    optimizer.zero_grad()
    for x, y in s.batches(2):
        s.loss(x, y).backward()


@healthy
def losses_summed_over_batches_in_eval_mode(s):
    s.model.eval()
    for _ in range(6):
        update(s.optimizer, sum(s.loss(x, y) for x, y in s.held_out) / 8)


@healthy
def zeroed_through_data(s):
    for x, y in s.batches():
        s.loss(x, y).backward()
        s.optimizer.step()
        for parameter in s.model.parameters():
            parameter.grad.data.zero_()


@healthy
def zeroed_between_forward_and_backward(s):
    for x, y in s.batches():
        update(s.optimizer, s.loss(x, y))


def _gan(s, critic_steps, detach):
    maker, critic = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))
    for_maker, for_critic = sgd(maker, 0.01), sgd(critic, 0.01)
    for i, (x, _) in enumerate(s.batches(6)):
        critic.train()
        fake = maker(torch.randn(16, 4))
        loss = critic(fake.detach() if detach else fake).mean() - critic(x).mean()
        for_maker.zero_grad()
        update(for_critic, loss, retain_graph=not detach)
        if i % critic_steps == critic_steps - 1:
            critic.eval()
            update(for_maker, -critic(fake).mean())


@healthy
def wgan(s):
    _gan(s, 1, detach=True)


@healthy
def wgan_whose_generator_steps_seldom(s):
    _gan(s, 25, detach=False)


@healthy
def real_and_fake_backward_apart(s):
    for x, y in s.batches():
        s.optimizer.zero_grad()
        for inputs in (x, x + 0.1):
            s.loss(inputs, y).backward()
        s.optimizer.step()


@healthy
def gradient_penalty(s):
    for x, y in s.batches():
        (grad,) = torch.autograd.grad(s.model(x.requires_grad_()).sum(), x, create_graph=True)
        update(s.optimizer, s.loss(x, y) + 0.1 * grad.square().mean())


@healthy
def frozen_backbone(s):
    s.model[0].requires_grad_(False)
    s.train()


@healthy
def head_only(s):
    everything = s.optimizer  # noqa: F841  (left over from an earlier cell)
    s.optimizer = sgd(s.model[4])
    s.train(12)


@healthy
def head_first_and_then_everything(s):
    everything, s.optimizer = s.optimizer, sgd(s.model[4])
    s.train()
    s.optimizer = everything
    s.train()


@healthy
def unfrozen_later(s):
    s.model[0].requires_grad_(False)
    s.train()
    s.model[0].requires_grad_(True)
    s.train(16)


@healthy
def batch_norm_frozen_later(s):
    s.train(1)
    s.model[1].eval()
    s.train()


@healthy
def backbone_put_in_eval_mode_beside_a_head(s):
    backbone, head = s.model[:4], s.model[4]
    for i, (x, y) in enumerate(s.batches()):
        if i == 16:
            backbone.eval()
        update(s.optimizer, functional.cross_entropy(head(backbone(x)), y))


@healthy
def distillation_from_a_teacher_with_gradients(s):
    teacher = classifier().eval()
    for x, _ in s.batches():
        update(s.optimizer, functional.cross_entropy(s.model(x), teacher(x).softmax(1)))


@healthy
def adversarial_training(s):
    for x, y in s.batches(2):
        s.model.eval()
        attack = x.clone()
        for _ in range(3):
            s.model.zero_grad()
            s.loss(attack.requires_grad_(), y).backward()
            attack = (attack + 0.01 * attack.grad.sign()).detach()
        s.model.train()
        s.step(attack, y)


@healthy
def attack_on_a_trained_model(s):
    optimizer = s.optimizer
    s.model.eval()
    for x, y in s.batches():
        optimizer.zero_grad()
        s.loss(x.requires_grad_(), y).backward()


@healthy
def an_input_is_optimized(s):
    image = torch.randn(16, 8, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.05)
    s.model.eval()
    for _ in range(40):
        update(optimizer, s.loss(image, s.y[:16]))


@healthy
def maml(s):
    for x, y in s.batches():
        weights = dict(s.model.named_parameters())
        grads = torch.autograd.grad(s.loss(x, y), list(weights.values()), create_graph=True)
        adapted = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads, strict=True)}
        update(s.optimizer, functional.cross_entropy(torch.func.functional_call(s.model, adapted, x), y))


@healthy
def reptile(s):
    s.model = nn.Linear(8, 3)
    s.optimizer = sgd(s.model)
    for x, y in s.batches(1):
        clone = copy.deepcopy(s.model)
        inner = sgd(clone)
        for _ in range(3):
            update(inner, functional.cross_entropy(clone(x), y))
        for old, new in zip(s.model.parameters(), clone.parameters(), strict=True):
            old.grad = (old - new).detach()
        s.optimizer.step()


@healthy
def per_sample_clipping(s):
    for x, y in s.batches(1):
        sums = [torch.zeros_like(p) for p in s.model.parameters()]
        for part in torch.arange(16).split(4):
            s.optimizer.zero_grad()
            s.loss(x[part], y[part]).backward()
            nn.utils.clip_grad_norm_(s.model.parameters(), 1.0)
            sums = [total + p.grad for total, p in zip(sums, s.model.parameters(), strict=True)]
        for total, parameter in zip(sums, s.model.parameters(), strict=True):
            parameter.grad.copy_(total / 4)
        s.optimizer.step()


@healthy
def sharpness_aware(s):
    for x, y in s.batches():
        for sign in (1, -1):
            s.optimizer.zero_grad()
            s.loss(x, y).backward()
            if sign == 1:
                moves = [0.05 * p.grad for p in s.model.parameters()]
            for parameter, move in zip(s.model.parameters(), moves, strict=True):
                parameter.data.add_(sign * move)
        s.optimizer.step()


@healthy
def truncated_bptt(s):
    cell, hidden = nn.GRUCell(8, 3), torch.zeros(16, 3)
    optimizer = sgd(cell)
    for x, y in s.batches():
        hidden = cell(x, cell(x, hidden.detach()))
        update(optimizer, functional.cross_entropy(hidden, y), retain_graph=True)


@healthy
def a_backward_pass_for_each_time_step(s):
    cell = nn.GRUCell(8, 3)
    optimizer = sgd(cell)
    for x, y in s.batches(1):
        hidden = torch.zeros(16, 3)
        optimizer.zero_grad()
        for _ in range(12):
            hidden = cell(x, hidden)
            (functional.cross_entropy(hidden, y) / 12).backward(retain_graph=True)
        optimizer.step()


@healthy
def hand_written_sgd(s):
    optimizer = s.optimizer  # it only clears
    for x, y in s.batches():
        optimizer.zero_grad()
        s.loss(x, y).backward()
        for parameter in s.model.parameters():
            parameter.data -= 0.05 * parameter.grad


@healthy
def master_weights(s):
    masters = [nn.Parameter(p.detach().double()) for p in s.model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.05)
    for x, y in s.batches():
        s.model.zero_grad()
        s.loss(x, y).backward()
        for master, parameter in zip(masters, s.model.parameters(), strict=True):
            master.grad = parameter.grad.double()
        optimizer.step()
        for master, parameter in zip(masters, s.model.parameters(), strict=True):
            parameter.data.copy_(master)


@healthy
def optimizers_inside_backward(s):
    optimizers = {p: torch.optim.SGD([p], lr=0.05) for p in s.model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for x, y in s.batches():
        s.loss(x, y).backward()


@healthy
def lbfgs(s):
    s.model.eval()
    optimizer = torch.optim.LBFGS(s.model.parameters(), lr=0.1, max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = s.loss(s.x, s.y)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)


@healthy
def policy_gradient(s):
    s.model.eval()
    for _ in range(10):
        choices = [torch.distributions.Categorical(s.model(x[None]).softmax(1)) for x in s.x[:6]]
        update(s.optimizer, -sum(each.log_prob(each.sample()) * torch.randn(()) for each in choices).sum())


@healthy
def q_learning_with_growing_targets(s):
    target = copy.deepcopy(s.model)
    for i in range(100):
        s.model.eval()
        for state in s.x[:4]:
            s.model(state[None]).argmax()
        s.model.train()
        x = s.x[torch.randint(256, (16,))]
        wanted = i * torch.rand(16) / 4 + 0.5 * target(x).amax(1)
        update(s.optimizer, functional.smooth_l1_loss(s.model(x)[:, 0], wanted))


def _scheduled(s, scheduler):
    for x, y in s.batches():
        s.step(x, y)
        scheduler.step()


@healthy
def warm_up_from_zero_and_decay_to_zero(s):
    _scheduled(s, lr_scheduler.LambdaLR(s.optimizer, lambda i: min(i / 30, max(44 - i, 0) / 14)))


@healthy
def one_cycle(s):
    _scheduled(s, lr_scheduler.OneCycleLR(s.optimizer, 0.1, total_steps=49))


@healthy
def first_group_switched_off(s):
    groups = [{"params": s.model[:2].parameters()}, {"params": s.model[4].parameters()}]
    s.optimizer = torch.optim.SGD(groups, lr=0.05)
    _scheduled(s, lr_scheduler.LambdaLR(s.optimizer, [lambda i: i < 5, lambda i: 1]))


@healthy
def mixed_precision_with_clipping(s):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for x, y in s.batches():
        s.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = s.loss(x, y)
        scaler.scale(loss).backward()
        scaler.unscale_(s.optimizer)
        nn.utils.clip_grad_norm_(s.model.parameters(), 1.0)
        scaler.step(s.optimizer)
        scaler.update()


@healthy
def activation_checkpointing(s):
    for x, y in s.batches():
        update(s.optimizer, functional.cross_entropy(checkpoint(s.model, x, use_reentrant=False), y))


@healthy
def sparse_embedding(s):
    table = nn.Embedding(3, 8, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    for x, y in s.batches():
        optimizer.zero_grad(set_to_none=False)
        functional.mse_loss(table(y), x).backward()
        optimizer.step()


@healthy
def pairwise_losses(s):
    for x, y in s.batches():
        score, wanted = s.model(x)[:, :1], y.float()
        ranking = ((score - score.T) - (wanted[:, None] - wanted)).square().mean()
        nearest = (score - wanted).abs().amin(1).mean()
        update(s.optimizer, ranking + nearest + functional.cross_entropy(score @ score.T, torch.arange(16)))


@healthy
def log_softmax_before_cross_entropy(s):
    s.model.append(nn.LogSoftmax(1))
    s.train()


@healthy
def a_bad_batch_is_skipped(s):
    for i, (x, y) in enumerate(s.batches()):
        s.optimizer.zero_grad()
        loss = s.loss(x, y)
        if not 16 <= i < 21:
            loss.backward()
            s.optimizer.step()


@healthy
def folds_with_one_seed(s):
    for _ in range(3):
        torch.manual_seed(0)
        s.model = classifier()
        s.optimizer = sgd(s.model)
        s.train(1)


@healthy
def gradients_of_another_model_after_training(s):
    s.train(1)
    other = classifier()
    for x, y in s.batches(18):
        other.zero_grad()
        functional.cross_entropy(other(x), y).backward()


@healthy
def validation_that_needs_gradients(s):
    class Potential(nn.Linear):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).square().sum()
            return torch.autograd.grad(energy, x, create_graph=self.training)[0][:, :3]

    s.model = Potential(8, 1)
    s.optimizer = sgd(s.model)
    s.train(1)
    s.model.eval()
    for x, _ in s.held_out:
        s.model(x)


@healthy
def a_search_for_the_learning_rate(s):
    s.model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 3))
    s.optimizer = sgd(s.model, 1e-6)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(s.optimizer, 1.5)
    for x, y in s.batches(5):
        s.step(x, y)
        scheduler.step()


@healthy
def saliency_after_training_only_the_head(s):
    s.model[0].requires_grad_(False)
    s.optimizer = sgd(s.model[1:])
    s.train(1)
    s.model.requires_grad_(True).eval()
    for x, _ in s.batches(1):
        s.model(x).max().backward()


@healthy
def a_new_models_head_while_an_old_optimizer_lives_on(s):
    s.train(1)
    old, s.model = s.optimizer, classifier()
    s.optimizer = sgd(s.model[4])
    s.train(2)
    del old


@healthy
def a_closure_and_clearing_after_the_update(s):
    for x, y in s.batches(1):
        s.optimizer.step(lambda x=x, y=y: s.loss(x, y).backward())
        s.optimizer.zero_grad()


@healthy
def a_teacher_that_is_hidden_in_a_list(s):
    s.model.teacher = [classifier().eval()]
    s.loss = lambda x, y: functional.mse_loss(s.model(x), s.model.teacher[0](x))
    s.train(1)


@healthy
def only_the_head_beside_a_frozen_parameter(s):
    s.optimizer = sgd(s.model[4])
    s.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(()), requires_grad=False)]})
    s.train(1)


@healthy
def no_shuffle(s):
    s.loader = DataLoader(s.data, batch_size=16)
    s.train()


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_it_draws_no_warning(loop):
    assert [finding for finding in findings_from(loop) if finding.severity != "info"] == []
