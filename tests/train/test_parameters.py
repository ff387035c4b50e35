import pytest
import torch
from torch import nn

from nbtrain import NbtrainError, Schedule, distributed
from nbtrain.train import count_params, freeze, param_groups, unfreeze
from tests.jobs.support import spawn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm((2, 4))
        self.mlp = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.zeros(2, 4))
        self.embed = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))

    def no_weight_decay(self):
        return {"position"}


def tied():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    return model


def flags(model):
    return [one.requires_grad for one in model.parameters()], [one.training for one in model.modules()]


def settings_of(model, wrap=lambda model: model, **options):
    optimizer = torch.optim.AdamW(param_groups(wrap(model), lr=1.0, weight_decay=0.1, **options))
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = optimizer.param_groups
    return {
        names[id(one)]: (group["lr"], group["weight_decay"]) for group in groups for one in group["params"]
    }


def test_tied_weights_count_once():
    model = tied()
    freeze(model[0])
    assert count_params(model) == (50, 10, 40)
    assert str(count_params(model)) == "50 parameters: 10 trainable, 40 frozen"


def test_unfreeze_restores_what_was_even_after_freezing_twice():
    model = Transformer()
    model.embed.requires_grad_(False)
    model.head.eval()
    before, attributes = flags(model), set(vars(model))
    model.position.grad = torch.ones(2, 4)
    freeze(freeze(model))
    assert not any(map(any, flags(model)))
    assert model.position.grad is None
    assert set(vars(model)) == attributes
    assert flags(unfreeze(model)) == before


def test_eval_mode_can_be_left_alone_and_a_part_can_be_unfrozen():
    model = freeze(Transformer(), eval_mode=False)
    assert all(flags(model)[1])
    unfreeze(model.head)
    assert count_params(model).trainable == count_params(model.head).total


def test_a_tied_weight_frozen_through_both_owners_comes_back():
    model = tied()
    for part in model:
        freeze(part)
    assert count_params(unfreeze(model)).frozen == 0


def test_unfreeze_also_thaws_what_other_code_froze():
    assert count_params(unfreeze(tied().requires_grad_(False))).frozen == 0


def test_biases_norms_and_named_parameters_do_not_decay_but_lstm_matrices_do():
    model = nn.ModuleDict({"net": Transformer(), "lstm": nn.LSTM(2, 2), "marked": nn.Linear(2, 2)})
    model["marked"].weight.no_weight_decay = True
    freeze(model["net"].head)
    settings = settings_of(model)
    assert not any("head" in name for name in settings)
    assert {name for name, (_, decay) in settings.items() if decay} == {
        "net.embed.weight",
        *(f"net.blocks.{block}.mlp.{layer}.weight" for block in (0, 1) for layer in (0, 2)),
        "lstm.weight_ih_l0",
        "lstm.weight_hh_l0",
    }


def test_the_rate_decays_by_layer_and_reaches_the_weights():
    model = Transformer()
    optimizer = torch.optim.SGD(param_groups(model, lr=8.0, weight_decay=0, layer_decay=0.5, depth=2))
    probes = [
        model.position,
        model.embed.weight,
        *(one.norm.bias for one in model.blocks),
        model.head[0].bias,
    ]

    def moves():
        for parameter in probes:
            parameter.data.zero_()
            parameter.grad = -torch.ones_like(parameter)
        optimizer.step()
        return [parameter.mean().item() for parameter in probes]

    assert moves() == [1, 1, 2, 4, 8]
    assert optimizer.param_groups[0]["lr"] == 8
    Schedule(16).apply(optimizer, 0)
    assert moves() == [2, 2, 4, 8, 16]


def test_a_plain_stack_decays_layer_by_layer():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2))
    rates = {name: lr for name, (lr, _) in settings_of(model, layer_decay=0.5).items() if "bias" in name}
    assert rates == {"0.bias": 0.25, "2.bias": 0.5, "3.bias": 1}


def test_blocks_are_told_from_the_layers_inside_and_around_them():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)]
    model = nn.Sequential(nn.Linear(1, 8), *blocks, nn.Linear(8, 1))
    rates = {name: lr for name, (lr, _) in settings_of(model, layer_decay=0.5).items() if "bias" in name}
    assert [rates[name] for name in sorted(rates)] == [0.125, 0.25, 0.25, 0.5, 0.5, 1]


def test_wrappers_change_nothing():
    def work():
        model = Transformer()
        wraps = (
            distributed.wrap_ddp,
            torch.compile,
            lambda model: torch.compile(distributed.wrap_ddp(model)),
        )
        return [settings_of(model, wrap, layer_decay=0.5) for wrap in wraps]

    assert spawn(work).results[0] == [settings_of(Transformer(), layer_decay=0.5)] * 3


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (Transformer(), {"layer_decay": 0.5, "depth": 12}, "depth=12, but the model divides into 2"),
        (Transformer(), {"layer_decay": 0}, "layer_decay=0"),
        (Transformer(), {"lr": "1e-4"}, "lr='1e-4'"),
        (Transformer().requires_grad_(False), {}, "no trainable parameter"),
        (Transformer().parameters(), {}, "pass a torch.nn.Module"),
        (nn.LazyLinear(2), {}, "lazy"),
    ],
)
def test_bad_arguments_are_named(model, options, words):
    with pytest.raises(NbtrainError, match=words):
        param_groups(model, **{"lr": 1.0, "weight_decay": 0.1} | options)
