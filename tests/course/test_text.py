import gzip
import random
import unicodedata

import pytest
import torch
from torch import nn

from mini_lib.course.models import char_transformer
from mini_lib.course.text import Vocabulary, generate, python_help_text, read_text, token_batches

PROSE = "“Un café à 3 €…” said Zoë.\n\n\tAnd that was all.\n" * 30
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mon été.txt"


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, line_end):
    file.write_bytes(PROSE.replace("\n", line_end).encode(encoding))
    assert read_text(file) == PROSE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_other_scripts_are_read(file, encoding):
    text = "Съешь же ещё этих булок 🙂 你好\n" * 50
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize("seed", range(5))
def test_one_dash_among_ascii_is_not_taken_for_three_windows_characters(file, seed):
    line = "the quick brown fox jumps over a lazy dog while we sit in camelCase and watch (x[0], y) == {z}; _a_ `b`"
    words = random.Random(seed).choices(line.split(), k=1000)
    text = " ".join([*words[:500], "—", *words[500:]])
    file.write_bytes(text.encode())
    assert read_text(file) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_many_accents_are_no_sign_of_damage(file, encoding):
    text = "L'été dernier, à côté de l'hôtel, où était-il allé ? Ça m'a déçu, créée, éééé.\n" * 30
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == text


def test_invisible_strays_are_dropped(file):
    file.write_bytes(f"{PROSE}\0\ufeff{PROSE}\x1a".encode())
    assert read_text(file) == PROSE * 2


def test_an_accent_is_one_character_and_a_path_may_be_quoted(file):
    file.write_bytes(unicodedata.normalize("NFD", PROSE).encode())
    assert read_text(f'"{file}"') == PROSE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (" \r\n".encode("utf-16"), "is empty"),
        (b"Hello", "too short: it has 5 characters"),
        (random.Random(0).randbytes(5000), "binary"),
        (gzip.compress(PROSE.encode()), "binary"),
        (bytes(5000), "binary"),
        (bytes(range(128)) * 40, "binary"),
        (b"%PDF-1.7" + PROSE.encode(), "a PDF"),
        (rb"{\rtf1" + PROSE.encode(), "rich text"),
        ((PROSE + "é").encode()[:-1], "damaged"),
        (PROSE.encode("utf-16")[:-1], "damaged"),
        ("Съешь же ещё этих булок\n".encode("cp1251") * 50, "not in UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_its_cause(file, content, cause):
    file.write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_text(file)


def test_a_wrong_path_or_a_huge_file_gets_its_cause(file):
    with pytest.raises(ValueError, match="is missing"):
        read_text(file)
    with pytest.raises(ValueError, match="is a folder"):
        read_text(file.parent)
    with file.open("wb") as stream:
        stream.truncate(20_000_001)
    with pytest.raises(ValueError, match="the limit is 20,000,000"):
        read_text(file)


def test_the_help_text_survives_encoding():
    text = python_help_text()
    vocabulary = Vocabulary(text)
    assert len(text) > 100_000
    assert vocabulary.decode(vocabulary.encode(text).tolist()) == text


def test_an_unknown_character_is_named():
    with pytest.raises(ValueError, match="'z'"):
        Vocabulary("abc").encode("abz")


def test_token_batches_reach_every_window_and_resume():
    whole = list(token_batches(torch.arange(8), 4, context=5, steps=10))
    assert {row[0].item() for inputs, _ in whole for row in inputs} == {0, 1, 2}
    torch.manual_seed(1)
    torch.testing.assert_close(list(token_batches(torch.arange(8), 4, 5, steps=10, start=6)), whole[6:])
    with pytest.raises(ValueError, match="too few"):
        token_batches(torch.arange(5), 4, context=5, steps=1)


def test_tokens_are_drawn_as_often_as_the_scores_and_the_temperature_say():
    model = nn.Embedding.from_pretrained(torch.tensor([[1.0, 2.0], [1.0, 2.0]]).log())
    prompt = torch.zeros(1, dtype=torch.int64)
    assert generate(model, prompt, 3, context=1, temperature=0).tolist() == [0, 1, 1, 1]
    drawn = generate(model, prompt, 2000, context=1, temperature=0.5)
    assert drawn.float().mean().item() == pytest.approx(4 / 5, abs=0.03)


def test_sampling_outgrows_the_context_and_leaves_no_trace():
    vocabulary = Vocabulary("abcdef")
    model = char_transformer(len(vocabulary), context=4, dropout=0.5)
    model[1].eval()
    state = torch.get_rng_state()
    first, again, other = (
        vocabulary.decode(generate(model, vocabulary.encode("fed"), 20, context=4, seed=seed))
        for seed in (0, 0, 1)
    )
    assert (first[:3], len(first)) == ("fed", 23)
    assert first == again != other
    assert [layer.training for layer in model] == [True, False, True, True]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_diverged_model_says_so():
    model = nn.Embedding.from_pretrained(torch.full((2, 2), torch.nan))
    with pytest.raises(ValueError, match="diverged"):
        generate(model, torch.zeros(1, dtype=torch.int64), 1, context=1)
