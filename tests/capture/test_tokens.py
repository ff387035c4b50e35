"""Samples and tokens are counted where they are known, and a generation's tokens are timed."""

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import nbtrain
from tests.loops import quiet

MASK = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])


class Language(nn.Module):
    """A pass takes 4 ms, and 1 ms more for each position."""

    def __init__(self, wait=lambda ms: None):
        super().__init__()
        self.embed, self.head, self.wait = nn.Embedding(32, 4), nn.Linear(4, 32), wait

    def forward(self, input_ids, attention_mask=None):
        self.wait(4 + input_ids.shape[1])
        return self.head(self.embed(input_ids))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(32, 4), nn.GRU(4, 4)

    def forward(self, x):
        return self.rnn(self.embed(x))[0]


def ids(*shape):
    return torch.ones(shape, dtype=torch.long)


def fit(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in batches:
        model(x).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("length", [3, 35])
def test_a_loader_of_sequence_first_batches(length):
    with quiet() as run:
        fit(Recurrent(), DataLoader(list(ids(47, length)), 20, collate_fn=pad_sequence))
    assert run.steps.samples.tolist() == [20, 20, 7]
    assert run.steps.tokens.tolist() == [20 * length, 20 * length, 7 * length]


@pytest.mark.parametrize("batches", [list, lambda items: DataLoader(items, batch_size=None)])
def test_samples_are_missing_where_the_sequences_may_come_first(batches):
    with quiet() as run:
        fit(Recurrent(), batches([ids(35, 20)] * 3))
    assert run.steps.samples.isna().all()
    assert run.steps.tokens.tolist() == [700] * 3


def test_the_features_of_one_observation_are_no_samples():
    with quiet() as run:
        fit(nn.Linear(4, 2), [torch.ones(4)] * 3 + [torch.ones(5, 4)])
    assert run.steps.samples.isna().tolist() == [True, True, True, False]
    assert run.steps.samples[3] == 5


def test_a_short_last_batch_is_not_taken_for_sequence_first():
    with quiet() as run:
        fit(Language(), DataLoader(list(ids(47, 20)), 20, collate_fn=torch.stack))
    assert run.steps.samples.tolist() == [20, 20, 7]


def test_a_recommenders_ids_are_no_tokens():
    with quiet() as run:
        fit(nn.Sequential(nn.Embedding(32, 4), nn.Flatten(), nn.Linear(8, 1)), [ids(5, 2)] * 2)
    assert run.steps.tokens.isna().all()


@pytest.mark.parametrize("graph", [False, True])
def test_only_trained_tokens_count(graph):
    model, teacher = Language(), Language()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quiet() as run:
        for _ in range(2):
            for i, x in enumerate(DataLoader(ids(10, 6), 2)):
                with torch.no_grad():
                    teacher(x)
                loss = model(input_ids=x, attention_mask=MASK).sum()
                if i == 2:
                    continue
                loss.backward()
                if i in (1, 4):
                    optimizer.step()
            with torch.set_grad_enabled(graph):
                for x in DataLoader(ids(9, 50), 3):
                    model(x)
    assert run.steps.tokens.tolist() == [20] * 4
    assert run.summary()["padding_share"] == approx(2 / 12)


def test_a_mask_on_the_gpu_is_read_without_a_sync(card):
    model, x, mask = Language().cuda(), ids(2, 6).cuda(), MASK.cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with quiet() as run:
        before = card.syncs
        for _ in range(3):
            card.kernel(50)
            model(x, attention_mask=mask).sum().backward()
            optimizer.step()
        assert card.syncs == before
    assert run.steps.tokens.tolist() == [10] * 3


@torch.no_grad()
def generate(model, x, count, cache=True):
    for _ in range(count):
        new = model(x)[:, -1:].argmax(-1)
        x = new if cache else torch.cat([x, new], 1)


@pytest.mark.parametrize("prompts", [list, lambda items: DataLoader(items, None), nbtrain.steps])
def test_generation_has_a_first_token_and_later_ones(ticking, prompts):
    model = Language(ticking.wait).eval()
    with quiet() as run:
        for prompt in prompts([ids(2, 96)] * 3):
            generate(model, prompt, 20)
    assert run.steps.tokens.sum() == 3 * 2 * (96 + 19)
    assert not {finding.kind for finding in run.findings} - {"not_enough_steps"}
    assert "warmup" not in set(run.breakdown.part)
    text = " ".join(str(run).split())
    assert "First token 100 ms median of 3" in text
    assert "Each later token 5 ms median of 54" in text.replace("5.00", "5")
    assert ("leaves out 3 prefills" in text) == (prompts is list)
    assert (run.summary()["first_token_ms"], run.summary()["token_ms"]) == approx((100, 5))


def test_generation_with_no_cache(ticking):
    with quiet() as run:
        generate(Language(ticking.wait).eval(), ids(1, 6), 5, cache=False)
    assert run.metrics.value.tolist() == approx([10, 11, 12, 13])


def test_texts_of_growing_length_are_no_generation():
    model = Language().eval()
    with quiet() as run, torch.no_grad():
        for length in (5, 6, 7, 7, 3, 4):
            model(ids(1, length))
    assert run.steps.tokens.tolist() == [5, 6, 7, 7, 3, 4]
    assert run.metrics.empty
