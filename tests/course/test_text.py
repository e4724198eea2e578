# ruff: noqa: RUF001 (the samples have letters of other alphabets)
import gzip
import random
import sys
import unicodedata

import chardet
import pytest
import torch

from mini_lib.course.text import (
    Vocabulary,
    python_help_text,
    read_text,
    token_batches,
    tokenize_in_pieces,
)

ENGLISH = (
    "We paid £5 at the café by the station, and then walked home along the river. It was getting late, and there\n"
    "was nothing in the house to eat, so the others went into the town for something while I started the fire.\n"
)
PROSE = f"“Un café à 3 €…” said Zoë.\n\n\tAnd that was all.\n{ENGLISH}" * 10
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
PARAGRAPHS = {
    "Polish": "Wczoraj późnym wieczorem poszliśmy nad rzekę, żeby zobaczyć, jak księżyc świeci nad łąką. Nie było\n"
    "tam nikogo, więc usiedliśmy na starym moście i rozmawialiśmy o tym, co się stanie w przyszłym roku.\n",
    "Czech": "Včera večer jsme šli k řece, abychom viděli, jak měsíc svítí nad loukou. Nikdo tam nebyl, a proto\n"
    "jsme se posadili na starý most a povídali si o tom, co se stane příští rok, až skončí studium.\n",
    "Turkish": "Dün akşam ırmağın kıyısına gittik ve ayın çayırın üstünde nasıl parladığını gördük. Orada kimse\n"
    "yoktu, bu yüzden eski bir köprüde oturduk ve gelecek yıl neler olacağı hakkında uzun uzun konuştuk.\n",
    "Russian": "Вчера вечером мы пошли к реке, чтобы посмотреть, как луна светит над лугом. Там никого не было,\n"
    "поэтому мы сели на старом мосту и долго говорили про то, что будет в следующем году.\n",
    "Japanese": "昨日の夜、私たちは月が草原を照らすのを見るために川へ行きました。そこには誰もいなかったので、\n"
    "古い橋の上に座って、来年はどうなるのだろうかと長い間話していました。\n",
    "English": ENGLISH,
}
CODE_PAGES = [
    ("Polish", "cp1250"),
    ("Polish", "iso8859-2"),
    ("Czech", "cp1250"),
    ("Turkish", "cp1254"),
    ("Russian", "cp1251"),
    ("Japanese", "cp932"),
    ("English", "cp1252"),
]
PLAIN_LINE = "This line of the preface has nothing but ASCII in it.\n"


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
    text = (
        "L'été dernier, à côté de l'hôtel, où était-il allé ? Ça m'a déçu, créée, éééé. Nous sommes restés\n"
        "dans le jardin pendant des heures, et les enfants ont demandé une dernière histoire avant de rentrer.\n"
    ) * 15
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == text


@pytest.mark.parametrize("preface_lines", [0, 6000])
@pytest.mark.parametrize(("language", "encoding"), CODE_PAGES)
def test_a_code_page_is_read_right_even_after_a_long_preface(file, language, encoding, preface_lines):
    text = PLAIN_LINE * preface_lines + PARAGRAPHS[language] * 40
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == text


def test_a_text_that_says_too_little_about_its_code_page_is_refused(file):
    file.write_bytes("“Un café à 3 €…” said Zoë.\n".encode("cp1252") * 50)
    with pytest.raises(ValueError, match=r"unknown encoding.*UTF-8"):
        read_text(file)


def test_quotation_marks_that_first_appear_late_in_a_file_are_read_right(file):
    text = PARAGRAPHS["English"] * 2000 + "“The end”\n"
    file.write_bytes(text.encode("cp1252"))
    assert read_text(file) == text


@pytest.mark.parametrize("language", PARAGRAPHS)
def test_utf8_with_a_damaged_line_is_not_taken_for_a_code_page(file, language):
    half = (PARAGRAPHS[language] * 10).encode()
    file.write_bytes(half + "café\n".encode("cp1252") + half)
    with pytest.raises(ValueError, match="line 21 is not valid utf-8"):
        read_text(file)


@pytest.mark.parametrize("version", ["5.2.0", "6.0.0.post1", "7.4.3"])
def test_an_older_chardet_is_believed_about_unicode_alone(file, monkeypatch, version):
    detect = chardet.detect
    monkeypatch.setattr(chardet, "__version__", version)
    monkeypatch.setattr(chardet, "detect", lambda content: detect(content))  # 5.2 lacks the newer options
    text = PARAGRAPHS["Polish"] * 40
    file.write_bytes(text.encode("utf-16"))
    assert read_text(file) == text
    file.write_bytes(text.encode("cp1250"))
    with pytest.raises(ValueError, match=r"not in UTF-8.*--upgrade chardet"):
        read_text(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_read_without_chardet(file, monkeypatch, encoding):
    monkeypatch.setitem(sys.modules, "chardet", None)
    file.write_bytes(PROSE.encode(encoding))
    assert read_text(file) == PROSE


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
        ((PLAIN_LINE * 30 + "€").encode()[:-1], "cut short: line 31 "),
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
    characters = sorted(set(text))
    assert "".join(characters[token] for token in vocabulary.encode(text).tolist()) == text


def test_an_unknown_character_is_named():
    with pytest.raises(ValueError, match="'z'"):
        Vocabulary("abc").encode("abz")


@pytest.mark.parametrize("wrong", [{"batch_size": 0}, {"context": 0}, {"steps": -1}, {"seed": -1}])
def test_a_bad_argument_of_token_batches_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        token_batches(torch.arange(8), **{"batch_size": 2, "context": 4, "steps": 1} | wrong)


def trained_tokenizer(kind):
    """A small tokenizer that splits and marks its input as that family of models does."""
    tokenizers = pytest.importorskip("tokenizers")
    splitters = tokenizers.pre_tokenizers
    digits_in_threes = splitters.Split(tokenizers.Regex(r"\d{1,3}|\s*[^\d\s]+"), "isolated")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = {
        "gpt2": splitters.ByteLevel(add_prefix_space=False),
        "llama 2": splitters.Metaspace(prepend_scheme="first", split=False),
        "llama 3": digits_in_threes,
    }[kind]
    if kind != "gpt2":
        marks = [("<s>", 0), ("</s>", 1)]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=marks
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator([python_help_text()[:5000], PROSE, "0123456789" * 50, "=" * 99], trainer)
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt2", "llama 2", "llama 3"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        PROSE,
        python_help_text()[:20_000],
        "pi is " + "0123456789" * 300,
        "a" + "=" * 999 + " " * 999 + "b",
    ],
    ids=["empty", "prose", "help", "digits", "rules"],
)
def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole_text(kind, text):
    tokenizer = trained_tokenizer(kind)
    tokens = tokenize_in_pieces(text, lambda piece: tokenizer.encode(piece).ids, piece_length=301, overlap=50)
    assert tokens.dtype == torch.int64 and tokens.tolist() == tokenizer.encode(text).ids


def test_token_batches_reach_every_window_and_resume():
    whole = list(token_batches(torch.arange(8), 4, context=5, steps=10))
    assert {row[0].item() for inputs, _ in whole for row in inputs} == {0, 1, 2}
    torch.manual_seed(1)
    torch.testing.assert_close(list(token_batches(torch.arange(8), 4, 5, steps=10)[6:]), whole[6:])
    with pytest.raises(ValueError, match="too few"):
        token_batches(torch.arange(5), 4, context=5, steps=1)
