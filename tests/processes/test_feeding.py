"""How batches and commands reach a worker process, and where it runs."""

import copy
import io
import itertools
import os
import sys

import pytest
import torch.nn.functional as F

from mini_lib import Pipeline
from mini_lib.comm import wire
from mini_lib.comm.stream import read_frames, write_frame
from mini_lib.pipeline import connect, serve
from tests.pipeline.plain import assert_close, data, mlp, sgd


def test_a_closed_fit_has_learnt_every_batch_that_it_took_ahead():
    model, batches, taken = mlp(2), data([6] * 7), []
    plain = copy.deepcopy(model)
    endless = (taken.append(batch) or batch for batch in itertools.cycle(batches))
    with Pipeline(model, 2, F.cross_entropy, sgd, schedule="1f1b", microbatches=2, backend="gloo") as pipe:
        run = pipe.iter_fit(endless, every=100)
        assert len(next(run).losses) == 100
        run.close()
    assert 100 < pipe.updates == len(taken) <= 100 + 64
    optimizer = sgd(plain.parameters())
    for inputs, target in taken:
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), target).backward()
        optimizer.step()
    assert_close(model, plain)


@pytest.mark.parametrize(("seconds", "expected"), [(0.001, {32}), (0.06, {4}), (1, {1})])
def test_batches_come_in_groups_that_last_about_a_quarter_of_a_second(monkeypatch, seconds, expected):
    numbers, asked, now = itertools.count(), [], 0

    def ask(count):
        asked.append(count)
        feed.deliveries.put(wire.to_bytes(list(itertools.islice(numbers, count))))

    monkeypatch.setattr(serve, "monotonic", lambda: now)
    feed = serve.RemoteFeed(ask)
    for number in range(400):
        assert feed.take() == number
        now += seconds
    assert set(asked[-8:]) == expected


def test_a_stream_that_is_cut_anywhere_gives_only_whole_frames():
    messages, ends = [("train", b"one\ntwo"), ("feed-7", bytes(70))], []
    stream = io.BytesIO()
    for topic, frame in messages:
        write_frame(stream, topic, frame)
        ends.append(stream.tell())
    for length in range(ends[-1] + 1):
        whole = sum(end <= length for end in ends)
        assert list(read_frames(io.BytesIO(stream.getvalue()[:length]))) == messages[:whole]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds workers")
@pytest.mark.parametrize(("allowed", "expected"), [({6, 3}, [[6]]), ({0}, []), ({0, 1, 2}, [])])
def test_a_worker_keeps_to_a_core_only_when_there_is_one_for_each(monkeypatch, allowed, expected):
    bound = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: bound.append(cores))
    connect.keep_to_own_core(rank=1, world=2)
    assert bound == expected
