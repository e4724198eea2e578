"""`mini-lib train --model`, on a tiny Llama."""

import sys
from functools import partial

import pytest
import torch

from mini_lib.cli.train_files import run_record
from mini_lib.course.settings import lr_factor
from mini_lib.course.text import token_batches
from tests.cli.test_train import interrupt_after, saved, start, train
from tests.course import tiny_models
from tests.course.tiny_models import TEXT, WORDS, assert_moved_alike, read

pytestmark = pytest.mark.slow  # importing transformers takes seconds


@pytest.fixture
def flags(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT)
    return [
        "--model",
        tiny_models.save_llama(tmp_path / "llama"),
        "--text",
        tmp_path / "book.txt",
        "--steps",
        4,
    ]


def assert_plain_pytorch(folder):
    tokens = torch.tensor([WORDS.index(word) for word in TEXT.split()])
    batches = token_batches(tokens[: len(tokens) * 9 // 10], 4, 16, 4)
    expected = tiny_models.plainly_trained("llama", batches, 1e-4, partial(lr_factor, steps=4))
    assert_moved_alike(read(folder), expected, read("llama"))


def test_a_stopped_run_resumes_on_other_stages_and_exports_what_plain_pytorch_trains(
    flags, monkeypatch, capsys
):
    flags += ["--save", "run.pt", "--save-every", 2, "--export", "tuned", "--prompt", "a mat"]
    interrupt_after(monkeypatch, 3)
    assert train(*flags) == 130 and saved("run.pt")["updates"] == 2
    assert train(*flags, "--resume", "--context", 8) == 1
    assert "--context was 16" in capsys.readouterr().err
    assert train(*flags, "--resume", "--stages", 3, "--microbatches", 4) == 0
    printed = capsys.readouterr().out
    assert "Resuming after update 2" in printed and "stage 2: " in printed
    assert "At update 4 it writes: 'a mat " in printed
    assert_plain_pytorch("tuned")


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface has other names elsewhere")
@pytest.mark.long
def test_under_torchrun_the_workers_alone_hold_the_model_and_resume_a_local_run(flags, tmp_path, monkeypatch):
    flags += ["--save", tmp_path / "run.pt", "--save-every", 2, "--export", tmp_path / "tuned"]
    interrupt_after(monkeypatch, 3)
    assert train(*flags, "--stages", 3) == 130
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = start(*flags, "--resume", "--prompt", "a mat", launcher=torchrun)
    try:
        printed, errors = process.communicate(timeout=240)
    finally:
        process.terminate()
    assert process.returncode == 0, errors
    assert "backend gloo" in printed and printed.count("At update 4 it writes: 'a mat ") == 1
    assert_plain_pytorch("tuned")


def test_lora_gives_one_adapter_on_any_backend_and_resumes_from_a_file_without_the_base(
    flags, monkeypatch, capsys
):
    flags += ["--lora", 2, "--rate", 0.01]
    assert train(*flags, "--export", "unbroken") == 0
    flags += ["--save", "run.pt", "--save-every", 2, "--export", "resumed"]
    interrupt_after(monkeypatch, 3)
    assert train(*flags) == 130
    assert "lm_head.weight" not in " ".join(saved("run.pt")["model"])
    assert train(*flags, "--resume", "--lora", 4) == 1
    assert "--lora was 2" in capsys.readouterr().err
    assert train(*flags, "--resume", "--backend", "shm", "--prompt", "a mat") == 0
    ids = torch.tensor([[1, 2, 3]])
    base, unbroken, resumed = (read(folder)(ids).logits for folder in ("llama", "unbroken", "resumed"))
    assert (resumed - unbroken).norm() < 0.01 * (unbroken - base).norm()


def test_a_finished_run_can_be_exported_later_but_not_resumed_as_another_model(flags, tmp_path, capsys):
    assert train(*flags, "--save", "run.pt") == 0
    (tmp_path / "llama").rename("moved")
    assert train(*flags, "--model", "moved", "--save", "run.pt", "--resume", "--export", "tuned") == 0
    (tmp_path / "moved").rename("llama")
    assert_plain_pytorch("tuned")
    other = tiny_models.save_llama(tmp_path / "other", num_hidden_layers=1)
    assert train(*flags, "--model", other, "--save", "run.pt", "--resume") == 1
    assert "--model was a LlamaForCausalLM of" in capsys.readouterr().err


def test_a_run_is_not_resumed_with_another_tokenizer(flags, tmp_path, capsys):
    flags += ["--save", "run.pt"]
    assert train(*flags) == 0
    file = tmp_path / "llama" / "tokenizer.json"
    file.write_text(file.read_text().replace('"cat"', '"dog"'))
    assert train(*flags, "--resume") == 1
    assert "the tokenizer of --model now makes other tokens" in capsys.readouterr().err


def test_a_run_whose_record_has_no_tokens_resumes(flags, monkeypatch):
    def without_tokens(*arguments):
        record = run_record(*arguments)
        del record["flags"]["tokens"]
        return record

    flags += ["--save", "run.pt", "--save-every", 2, "--export", "tuned"]
    with monkeypatch.context() as earlier:
        earlier.setattr("mini_lib.cli.train.run_record", without_tokens)
        interrupt_after(earlier, 3)
        assert train(*flags) == 130
    assert train(*flags, "--resume") == 0
    assert_plain_pytorch("tuned")


def test_a_run_that_keeps_nothing_says_so_and_a_diverged_one_exports_nothing(flags, tmp_path, capsys):
    assert train(*flags) == 0
    assert "will not be kept" in capsys.readouterr().out
    assert train(*flags, "--rate", 1e30, "--export", "tuned") == 1
    assert "diverged" in capsys.readouterr().err and not (tmp_path / "tuned").exists()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--model ./lama", "Did you mean llama?"),
        ("--export llama", "no empty folder"),
        ("--export book.txt", "no empty folder"),
        ("--export no/tuned", "a folder that exists"),
        ("--export x --save x", "the same path"),
        ("--context 17", "the model's 16 tokens"),
        ("--rows 1", "more --rows"),
        ("--stages 9", "Use 5 or fewer"),
        ("--prompt=", "--prompt is empty"),
    ],
)
def test_bad_flags_are_explained_and_change_no_file(flags, tmp_path, capsys, more, message):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert train(*flags, *more.split()) == 1
    assert message in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_another_models_tokenizer_is_refused(flags, tmp_path, capsys):
    assert train(*flags, "--model", tiny_models.save_llama(tmp_path / "small", vocab_size=4)) == 1
    assert "the model's own tokenizer" in capsys.readouterr().err


def test_the_tokenizer_is_never_given_a_long_text_at_once(flags, tmp_path, monkeypatch):
    from transformers import PreTrainedTokenizerBase

    lengths, tokenize = [], PreTrainedTokenizerBase.__call__

    def measured(tokenizer, text, **options):
        lengths.append(len(text))
        return tokenize(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", measured)
    text = TEXT * 100
    (tmp_path / "book.txt").write_text(text)
    assert train(*flags) == 0
    assert max(lengths) < len(text) / 5 and len(text) <= sum(lengths) < 1.1 * len(text)


def test_a_disk_that_fills_up_at_the_tokenizer_gets_a_message(flags, monkeypatch, capsys):
    from transformers import PreTrainedTokenizerBase

    def fail(*arguments, **options):
        raise Exception("No space left on device (os error 28)")  # as the tokenizers library does

    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", fail)
    assert train(*flags, "--export", "tuned") == 1
    assert "No space left on device" in capsys.readouterr().err
