import gzip
import hashlib
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from mini_lib.course import data
from mini_lib.course.data import accuracy, batches, fashion_mnist
from mini_lib.course.files import shipped_folder

ARCHIVE = shipped_folder("data") / "fashion_mnist.npz"


def test_the_labels_are_those_that_fashion_mnist_starts_with():
    train, test = fashion_mnist()
    assert train.targets[:10].tolist() == [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]
    assert test.targets[:10].tolist() == [9, 2, 1, 1, 6, 1, 4, 6, 5, 7]


@pytest.mark.parametrize("size", [7, 14, 28])
def test_images_are_pooled_and_standardised_by_the_training_set(size):
    with np.load(ARCHIVE) as stored:
        raw_train, raw_test = (
            stored[name].reshape(-1, 1, size, 28 // size, size, 28 // size).mean((3, 5))
            for name in ("train_images", "test_images")
        )
    _, test = fashion_mnist(size, flat=False, dtype=torch.float64)
    expected = torch.from_numpy((raw_test - raw_train.mean()) / raw_train.std())
    torch.testing.assert_close(test.inputs, expected, atol=1e-5, rtol=0)


def test_held_out_samples_are_the_last_and_do_not_shape_the_training_set():
    whole, _ = fashion_mnist()
    train, tuning = fashion_mnist(holdout=9900)
    assert torch.equal(torch.cat([train.targets, tuning.targets]), whole.targets)
    assert (len(train.inputs), len(tuning.inputs)) == (100, 9900)
    assert train.inputs.mean().abs() < 1e-5


def test_changing_the_result_does_not_change_the_next_one():
    for tensor in fashion_mnist(28)[0]:
        tensor.zero_()
    assert all(tensor.any() for tensor in fashion_mnist(28)[0])


@pytest.mark.parametrize(
    ("name", "value"), [("size", 0), ("size", 29), ("size", (1, 2, 3)), ("holdout", -1), ("holdout", 10_000)]
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        fashion_mnist(**{name: value})


def test_a_damaged_archive_is_refused(tmp_path, monkeypatch):
    shutil.copy(ARCHIVE.with_suffix(".sha256"), tmp_path)
    (tmp_path / ARCHIVE.name).write_bytes(ARCHIVE.read_bytes()[:-1])
    monkeypatch.setattr(data, "shipped_folder", lambda name: tmp_path)
    with pytest.raises(ValueError, match="checksum"):
        fashion_mnist()


def test_a_newer_archive_is_refused(tmp_path, monkeypatch):
    archive = tmp_path / ARCHIVE.name
    np.savez(archive, format_version=2)
    archive.with_suffix(".sha256").write_text(f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  x")
    monkeypatch.setattr(data, "shipped_folder", lambda name: tmp_path)
    with pytest.raises(ValueError, match="has format 2"):
        fashion_mnist()


def test_the_script_cuts_the_first_samples_into_an_archive_that_loads(tmp_path, monkeypatch):
    labels = (np.arange(10_001) % 10).astype(np.uint8)
    for name, array in {"labels-idx1": labels, "images-idx3": labels.repeat(4).reshape(-1, 2, 2)}.items():
        header = struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape)
        for split in ("train", "t10k"):
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    script = ARCHIVE.with_name("cut_fashion_mnist.py")
    subprocess.run([sys.executable, script, tmp_path, "--output", tmp_path], check=True)
    monkeypatch.setattr(data, "shipped_folder", lambda name: tmp_path)
    train, test = fashion_mnist(2)
    assert train.targets.tolist() == list(range(10)) * 1000
    assert test.inputs.shape == (2000, 4)


def samples_of(steps, seed=0, start=0):
    samples = torch.arange(22)
    made = list(batches(samples, -samples, 5, steps, seed)[start:])
    assert all(torch.equal(inputs, -targets) for inputs, targets in made)
    return [inputs.tolist() for inputs, _ in made]


def test_each_epoch_is_a_new_shuffle_without_repeats():
    first, second = torch.tensor(samples_of(8)).view(2, 20).tolist()
    assert len(set(first)) == len(set(second)) == 20
    assert first != second


def test_batches_depend_on_their_seed_alone():
    state = torch.get_rng_state()
    before = samples_of(9)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(5)
    assert samples_of(9) == before != samples_of(9, seed=1)


@pytest.mark.parametrize("start", [1, 4, 7, 9, 12])
def test_a_resumed_run_gets_the_batches_that_it_would_have_got(start):
    assert samples_of(9, start=start) == samples_of(9)[start:]


def test_batches_can_be_sliced_as_a_list_can():
    made = batches(torch.arange(8), torch.arange(8), 2, steps=9)[2:]
    assert [y.tolist() for _, y in made[1:-1:2]] == [y.tolist() for _, y in list(made)[1:-1:2]]


@pytest.mark.parametrize(
    ("name", "value"), [("batch_size", 0), ("batch_size", 9), ("steps", 2.5), ("seed", -1)]
)
def test_batches_names_a_bad_argument(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        batches(torch.zeros(8), torch.zeros(8), **{"batch_size": 2, "steps": 1, name: value})


def test_accuracy_leaves_out_ignored_targets():
    scores = torch.eye(4).view(2, 2, 4)
    assert accuracy(scores, torch.tensor([[0, 1], [0, -100]])) == pytest.approx(2 / 3)


def test_accuracy_does_not_broadcast():
    with pytest.raises(ValueError, match="shape"):
        accuracy(torch.eye(4), torch.zeros(4, 1))
