"""How batches and commands reach a worker process."""

import copy
import io
import itertools

import torch.nn.functional as F

from mini_lib import Pipeline
from mini_lib.pipeline.backends.server import read_frames, write_frame
from tests.pipeline.plain import assert_close, data, mlp, sgd


def test_a_closed_fit_has_learnt_every_batch_that_it_took_ahead():
    model, batches, taken = mlp(2), data([6] * 7), []
    plain = copy.deepcopy(model)
    endless = (taken.append(batch) or batch for batch in itertools.cycle(batches))
    with Pipeline(model, 2, F.cross_entropy, sgd, schedule="1f1b", microbatches=2, backend="gloo") as pipe:
        run = pipe.iter_fit(endless, every=100)
        assert len(next(run).losses) == 100
        run.close()
    assert pipe.updates == len(taken) == 101
    optimizer = sgd(plain.parameters())
    for inputs, target in taken:
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), target).backward()
        optimizer.step()
    assert_close(model, plain)


def test_a_stream_that_is_cut_anywhere_gives_only_whole_frames():
    messages, ends = [("call", b"one\ntwo"), ("fit", bytes(70))], []
    stream = io.BytesIO()
    for topic, frame in messages:
        write_frame(stream, topic, frame)
        ends.append(stream.tell())
    for length in range(ends[-1] + 1):
        whole = sum(end <= length for end in ends)
        assert list(read_frames(io.BytesIO(stream.getvalue()[:length]))) == messages[:whole]
