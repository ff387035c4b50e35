"""`log_text`, `log_image` and `log_audio`."""

import io
import threading
import wave

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import nbtrain
from nbtrain.capture.api import media_budget, media_formats
from tests.loops import quiet
from tests.simulated import Work

RGB = np.arange(5 * 7 * 3, dtype=np.uint8).reshape(5, 7, 3)


def rows_of(run):
    return list(zip(*run._record.ranks[0]["media"].columns().values(), strict=True))


def notes_of(run):
    return " ".join(run._record.ranks[0].state.get("notes", []))


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def logged_image(image, **options):
    with quiet() as run:
        nbtrain.log_image("x", image, **options)
    return pixels(rows_of(run)[0][3])


def sound(data):
    with wave.open(io.BytesIO(data)) as file:
        return np.frombuffer(file.readframes(10**9), np.int16).reshape(
            -1, file.getnchannels()
        ), file.getframerate()


def test_outside_a_profile_nothing_is_even_looked_at():
    assert [nbtrain.log_text(1, 2), nbtrain.log_image(1, 2), nbtrain.log_audio(1, 2, 3)] == [None] * 3


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        RGB.tolist(),
        RGB.transpose(2, 0, 1),
        RGB[None] / 255,
        Image.fromarray(RGB),
        [torch.tensor(RGB)],
        torch.tensor(RGB).permute(2, 0, 1)[None].div(255).requires_grad_(),
        torch.tensor(RGB).long(),
    ],
)
def test_every_form_of_an_image_gives_the_same_pixels(image):
    np.testing.assert_equal(logged_image(image), RGB)


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (torch.tensor([[0, 0.5, 1]], dtype=torch.bfloat16), [0, 128, 255]),
        (np.array([[-2.0, 0, 2, np.nan, np.inf]]), [0, 128, 255, 0, 255]),
        (np.array([[0, 1000]]), [0, 255]),
        (np.array([[True, False]]), [255, 0]),
        (np.array([[7.0, 7.0]]), [255, 255]),
    ],
)
def test_other_ranges_are_stretched(values, shown):
    assert logged_image(values).tolist() == [shown]


def test_a_batch_is_a_grid_in_either_channel_order():
    batch = np.stack([RGB, RGB + 100])
    grid = logged_image(batch)
    np.testing.assert_equal([grid[:, :7], grid[:, -7:]], batch)
    np.testing.assert_equal(logged_image(torch.tensor(batch).permute(0, 3, 1, 2)), grid)
    assert logged_image(torch.zeros(3, 5, 7), layout="NHW").shape == (5, 25)
    assert logged_image([RGB, np.zeros((9, 2)), Image.new("RGBA", (2, 2))]).shape == (9, 25, 4)


def test_a_figure_is_drawn():
    assert logged_image(Figure((2, 1), 50, facecolor="red"))[..., :3].tolist() == [[[255, 0, 0]] * 100] * 50


def test_sounds_keep_their_samples():
    stereo = np.array([[0, 0.5, 1], [0, -0.5, -1]])
    with quiet() as run:
        for samples in (stereo, torch.tensor(stereo.T * 4), np.rint(stereo * 32767).astype(np.int16)):
            nbtrain.log_audio("stereo", samples, 8000)
        nbtrain.log_audio("batch", torch.zeros(3, 100), 8000)
    rows = rows_of(run)
    for _, _, _, data in rows[:3]:
        np.testing.assert_equal(sound(data), ([[0, 0], [16384, -16384], [32767, -32767]], 8000))
    assert [name for _, name, _, _ in rows[3:]] == ["batch/0", "batch/1", "batch/2"]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: nbtrain.log_text("t", 3), "'t': 3 is not a str"),
        (lambda: nbtrain.log_image(RGB, "x"), "need a name first"),
        (lambda: nbtrain.log_image("i", "cat.png"), "'i': got 'cat.png'"),
        (lambda: nbtrain.log_image("i", torch.zeros(784)), r"shape \(784,\)"),
        (lambda: nbtrain.log_image("i", torch.zeros(2, 5, 8, 8)), "1, 3 or 4 channels"),
        (lambda: nbtrain.log_image("i", torch.zeros(0, 3, 8, 8)), "shape"),
        (lambda: nbtrain.log_image("i", RGB, layout="XYZ"), "layout='XYZ'"),
        (lambda: nbtrain.log_image("i", torch.eye(2).to_sparse()), "dense"),
        (lambda: nbtrain.log_audio("a", [], 8000), "'a' of shape"),
        (lambda: nbtrain.log_audio("a", [1j], 8000), "real numbers"),
        (lambda: nbtrain.log_audio("a", [0.0], 0), "sample_rate=0"),
        (lambda: nbtrain.log_audio("a", [0.0], "16k"), "sample_rate='16k'"),
    ],
)
def test_bad_input_is_named(call, says):
    with quiet() as run, pytest.raises(nbtrain.NbtrainError, match=says):
        call()
    assert not rows_of(run)


def test_each_item_is_bounded_and_the_run_says_so():
    noise = np.random.default_rng(0)
    with quiet() as run:
        nbtrain.log_text("t", "é" * 100_000)
        nbtrain.log_image("i", noise.integers(0, 256, (70, 150, 150, 3), np.uint8))
        nbtrain.log_audio("a", np.zeros(2_000_000, np.float32), 16_000)
    text, image, audio = (data for *_, data in rows_of(run))
    assert text.decode() == "é" * 32_000
    assert len(image) <= media_formats.MAX_IMAGE_BYTES
    assert len(audio) <= media_formats.MAX_AUDIO_BYTES
    for said in (
        "'t' was cut to 64.0 kB",
        "'i' keeps its first 64 images and was scaled down",
        "'a' was cut to 62 s",
    ):
        assert said in notes_of(run)


@pytest.mark.parametrize("names", ["often", "often {}"])
def test_a_long_run_keeps_early_and_late_steps(monkeypatch, names):
    monkeypatch.setattr(media_budget, "MAX_RUN_BYTES", 400_000)
    with quiet() as run:
        for step in nbtrain.steps(range(1000)):
            nbtrain.log_text(names.format(step), str(step))
            if step == 500 and names == "often":
                nbtrain.log_text("rare", "500")
    steps = [step for step, *_ in rows_of(run)]
    assert [int(data) for *_, data in rows_of(run)] == steps
    assert (steps[0], steps[-1]) == (0, 999)
    assert len(steps) <= 50
    assert np.diff(steps).max() < 100
    assert ("rare" in [name for _, name, *_ in rows_of(run)]) == (names == "often")
    assert "some were dropped" in notes_of(run)


def test_one_endless_step_is_bounded_too(monkeypatch):
    monkeypatch.setattr(media_budget, "MAX_RUN_BYTES", 400_000)
    with quiet() as run:
        for _ in range(100):
            nbtrain.log_text("t", "x")
    assert len(rows_of(run)) == 25
    assert "the rest of it was dropped" in notes_of(run)


def test_encoding_is_booked_as_overhead(ticking, monkeypatch):
    encode = media_formats.encode_text
    monkeypatch.setattr(media_formats, "encode_text", lambda text: ticking.wait(7) or encode(text))
    with quiet() as run:
        for _ in nbtrain.steps(range(2)):
            nbtrain.log_text("t", "x")
    assert run.steps["overhead_ms"].tolist() == pytest.approx([7, 7])


def test_another_thread_and_a_nested_profile_are_served():
    with quiet() as outer, quiet() as inner:
        thread = threading.Thread(target=nbtrain.log_text, args=("t", "x"))
        thread.start()
        thread.join()
    assert rows_of(outer) == rows_of(inner) == [(0, "t", "text", b"x")]


def test_a_tensor_on_a_card_is_read_without_a_sync_and_keeps_its_value(card):
    model = Work(card, forward_ms=10)
    image = torch.zeros(2, 2, dtype=torch.uint8, device="cuda")
    with quiet() as run:
        for step in nbtrain.steps(range(5)):
            if not step:
                before = card.syncs
            model(image.float())
            nbtrain.log_image("x", image)
            image += 1
            assert card.syncs == before
    assert [(step, pixels(data)[0, 0]) for step, _, _, data in rows_of(run)] == [(n, n) for n in range(5)]


def test_media_are_saved_and_shown(tmp_path):
    with quiet(save=tmp_path) as run:
        for step in nbtrain.steps(range(20)):
            nbtrain.log_image("picture", RGB)
            nbtrain.log_text("words", f"text {step}")
        nbtrain.log_audio("sound", [0.0, 0.5], 8000)
    loaded = nbtrain.load(tmp_path)
    assert rows_of(loaded) == rows_of(run)
    loaded.to_html(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    for part in ("20 images, 6 shown", 'alt="picture, step 19"', ">text 19<", "data:audio/wav;base64,"):
        assert part in html
