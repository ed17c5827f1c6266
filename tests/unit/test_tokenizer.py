"""The tokenizer and the detokenizer, against the `tokenizers` package."""

import copy
import functools
import itertools
import json
import random
import subprocess
import unicodedata

import pytest
import tokenizers
from support.server import ROOT, Server
from support.tokenizer_styles import (
    LLAMA2_NORMALIZER,
    REAL,
    STYLES,
    added_token_flags,
    byte_level,
    llama3,
    metaspace,
    qwen,
    real_path,
    sentencepiece,
    split,
    stages,
    template,
    write_style,
)

DRIVER = ROOT / "build/asan/tests/support/tokenizer_driver"


class Pair:
    """One tokenizer.json, as we read it and as the oracle does."""

    def __init__(self, path):
        self.path = path
        self.oracle = tokenizers.Tokenizer.from_file(str(path)).compile()
        self.added = [token["content"] for token in json.loads(path.read_text())["added_tokens"]]

    def ask(self, lines):
        commands = "".join(f"{line}\n" for line in lines).encode()
        result = subprocess.run([DRIVER, self.path], input=commands, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return [json.loads(line.decode()) for line in result.stdout.splitlines()]

    def encode(self, texts, special=True, limit=1 << 28):
        return self.ask(f"encode {special:d} {limit} {text.encode().hex()}" for text in texts)

    def decode(self, sequences, skip):
        return self.ask(" ".join(map(str, ["decode", int(skip), *ids])) for ids in sequences)

    def check_encoding(self, texts, special=True):
        for text, ids in zip(texts, self.encode(texts, special), strict=True):
            assert ids == self.oracle.encode(text, add_special_tokens=special).ids, ascii(
                text[:300]
            )


@pytest.fixture(scope="module", params=[*REAL, *STYLES])
def pair(request, tmp_path_factory):
    if request.param in REAL:
        return Pair(real_path(request.param))
    return Pair(write_style(tmp_path_factory.mktemp(request.param), STYLES[request.param]))


# --- Text

PHRASES = [
    "The government of the country isn't what they'd've expected; I'M SURE IT'S fine, it'ſ not.",
    "for (int i = 0; i < n; ++i) {\n\tsum += a[i] * 0x1F; // naïve\r\n}\n\n",
    'def f(x):\n    return {"key": [1234567, 3.14e-10]}  # https://example.org/?q=a_b',
    "Привет, мир! Γειά σου κόσμε. مرحبا بالعالم ١٢٣ שָׁלוֹם עוֹלָם",
    "你好，世界。こんにちは、カタカナ 안녕하세요 สวัสดีชาวโลก नमस्ते दुनिया ४२ Tiếng Việt",
    "😀 👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 1️⃣ ½ ² Ⅷ ① ﬁ Å Ω \ufffd \U0010ffff \ue000 가\u11a7",
]
SPACES = [*" \t\n\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff▁"]
BLOCKS = [
    (0x0, 0x7F),
    (0x80, 0x24F),
    (0x300, 0x36F),
    (0x370, 0x6FF),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),
    (0x1E00, 0x2BFF),
    (0x3040, 0x30FF),
    (0x4E00, 0x9FFF),
    (0xAC00, 0xD7A3),
    (0xF900, 0xFFEF),
    (0x1D100, 0x1D7FF),
    (0x1F300, 0x1F64F),
]


def random_characters(rng):
    """Only those of Unicode 3.2, or emoji: each library has its own later version."""
    block = rng.choice(BLOCKS)
    characters = (chr(rng.randint(*block)) for _ in range(rng.randint(1, 8)))
    old = unicodedata.ucd_3_2_0
    return "".join(c for c in characters if old.category(c) != "Cn" or c >= "\U0001f300")


def random_text(rng, added):
    def excerpt():
        phrase = rng.choice(PHRASES)
        start = rng.randrange(len(phrase))
        return phrase[start : start + rng.randint(1, 40)]

    makers = [
        excerpt,
        lambda: unicodedata.normalize("NFD", excerpt()),
        lambda: random_characters(rng),
        lambda: rng.choice(SPACES) * rng.randint(1, 3),
        lambda: " " * rng.randint(1, 20),
        lambda: str(rng.getrandbits(rng.randint(1, 40))),
        lambda: rng.choice(added or ["<s>"]),
        lambda: unicodedata.normalize("NFD", rng.choice(added or ["<s>"]))[: rng.randint(1, 9)],
    ]
    return "".join(rng.choice(makers)() for _ in range(rng.randint(1, 12)))


@pytest.mark.parametrize("special", [True, False])
def test_ids_match(pair, special):
    rng = random.Random(special)
    texts = ["", " ", "\0", *PHRASES, *(random_text(rng, pair.added) for _ in range(600))]
    pair.check_encoding(texts, special)


@pytest.mark.parametrize("skip", [True, False])
def test_streamed_pieces_are_utf8_and_join_to_the_decoded_text(pair, skip):
    rng = random.Random(skip)
    size = pair.oracle.get_vocab_size()
    # Single bytes come first in every vocabulary, and added tokens first or last.
    ranges = [range(size), range(300), range(300), range(size - 12, size + 3)]
    if pair.oracle.token_to_id("<0x80>"):  # stray bytes have a test of their own
        ranges[:3] = [range(3 + 256, size), range(3 + 128), range(3)]
    sequences = [
        [rng.choice(rng.choice(ranges)) for _ in range(rng.randrange(30))] for _ in range(300)
    ]
    sequences += [pair.oracle.encode(random_text(rng, pair.added)).ids for _ in range(100)]
    for ids, pieces in zip(sequences, pair.decode(sequences, skip), strict=True):
        expected = pair.oracle.decode(ids, skip_special_tokens=skip)
        assert "".join(pieces) == expected, ids


def test_an_emoji_waits_for_its_last_byte():
    pair = Pair(real_path("gpt2"))
    ids = [pair.oracle.token_to_id(byte) for byte in "ðŁĺĢ"]
    assert pair.decode([ids, ids[:3], [-1, 2**31 - 1]], skip=True) == [
        ["", "", "", "😀", ""],
        ["", "", "", "\ufffd"],
        ["", "", ""],
    ]


def test_stray_bytes_of_sentencepiece(tmp_path):
    pair = Pair(write_style(tmp_path, STYLES["mistral"]))
    runs = [b"\xf0\x9f\x98", b"\x80\xff", b"\xe4\xe4\xb8", "é".encode() + b"\xe4"]
    sequences = [[3 + byte for byte in run] + [pair.oracle.token_to_id("▁the")] for run in runs]
    *hopeless, partly_valid = ("".join(pieces) for pieces in pair.decode(sequences, skip=True))
    assert hopeless == [pair.oracle.decode(ids) for ids in sequences[:-1]]
    assert partly_valid == "é\ufffd the"  # a stream cannot take the letter back


def test_a_served_sentencepiece_model_keeps_its_spaces(tiny_model, tmp_path):
    path = write_style(tmp_path, STYLES["llama2"])
    oracle = Pair(path).oracle
    config = json.loads((tiny_model("mistral") / "config.json").read_text())
    config["vocab_size"] = oracle.get_vocab_size()
    (tmp_path / "config.json").write_text(json.dumps(config))
    forced = {"max_tokens": 2, "logit_bias": {oracle.token_to_id("▁the"): 100}}
    with Server(tmp_path, "--load-format", "dummy") as server:
        assert server.complete("one of", **forced)["choices"][0]["text"] == " the the"
        [echo] = server.complete("one of", echo=True, logprobs=0, **forced)["choices"]
    assert echo["text"] == "one of the the"
    assert echo["logprobs"]["text_offset"] == [0, 0, 3, 6, 10]


def test_tokens_are_found_by_spelling(tmp_path):
    pair = Pair(write_style(tmp_path, qwen))
    spellings = ["Ġthe", "<think>", "<|im_start|>"]
    size = pair.oracle.get_vocab_size()
    expected = [[pair.oracle.token_to_id(spelling), size] for spelling in spellings]
    answers = pair.ask(f"find {text.encode().hex()}" for text in [*spellings, " the", ""])
    assert answers == [*expected, [-1, size], [-1, size]]


def test_huge_words(tmp_path):
    """At this size, anything quadratic would never end."""
    size = 1 << 19
    letters = "".join(random.Random(0).choices("etaoinshr", k=size))
    marks = "a" + "\u0301\u0323" * (size // 4)
    Pair(write_style(tmp_path, qwen)).check_encoding([letters, " " * size + "x", marks])
    Pair(write_style(tmp_path, STYLES["llama2"])).check_encoding([letters, " " * size + "x"])


def test_long_words_across_the_seams_of_windows(pair):
    rng = random.Random(0)
    runs = "".join(rng.choice("-=*#.") * rng.randint(1, 700) for _ in range(60))
    letters = "".join(rng.choices(["the", "ing", "a", "aa", "é", "世界"], k=9000))
    pair.check_encoding([runs, letters, *("a" * size for size in (4095, 4096, 4097, 7681))])


def test_a_words_end_can_decide_its_first_token(tmp_path):
    """Each pair merges before the one on its left, so no window short of the word is right."""
    chain = "".join(map(chr, range(0xAC00, 0xAC00 + 10_000)))

    def edit(spec):
        sentencepiece(spec)
        merges = [list(pair) for pair in itertools.pairwise(chain)][::-1]
        vocab = spec["model"]["vocab"]
        for token in ["<|user|>", *chain, *map("".join, merges)]:
            vocab[token] = len(vocab)
        spec["model"]["merges"] = merges

    Pair(write_style(tmp_path, edit)).check_encoding([chain, chain[:-1], "a" * 9000 + chain[1:]])


def test_the_limit_on_ids_is_exact(tmp_path):
    pair = Pair(write_style(tmp_path, added_token_flags))
    texts = ["one two three", "<s> <s>", "e" * 5000]
    for text, ids in zip(texts, pair.encode(texts), strict=True):
        assert pair.encode([text], limit=len(ids)) == [ids]
        for limit in [len(ids) - 1, 3]:
            message = f"the text is longer than the limit of {limit} tokens"
            assert pair.encode([text], limit=limit) == [{"full": True, "error": message}]


def test_text_that_is_not_utf8_is_refused(tmp_path):
    answers = Pair(write_style(tmp_path, qwen)).ask(["encode 1 100 6162ff"])
    assert answers == [{"full": False, "error": "the text is not UTF-8 (at byte 2)"}]


def test_a_file_saved_with_a_bom_and_crlf(tmp_path):
    pair = Pair(write_style(tmp_path, llama3))
    text = json.dumps(json.loads(pair.path.read_text()), indent=1, ensure_ascii=False)
    pair.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    pair.check_encoding(PHRASES)


# --- Files that are refused

FAULTS = [
    ("model", None, 'it has no "model" object'),
    ("model.type", "Unigram", "model: Unigram is not supported (only BPE)"),
    ("model.dropout", 0.1, "dropout is not supported"),
    ("model.end_of_word_suffix", "</w>", "end_of_word_suffix is not supported"),
    ("model.vocab", [], "model.vocab must be an object"),
    ("model.vocab", {}, "model.vocab is empty"),
    ("model.vocab.a", -1, 'the id of the token "a" must be an integer from 0'),
    ("model.vocab.a", 2**40, 'the id of the token "a" must be an integer from 0'),
    ("model.vocab.a", 0, 'the tokens "!" and "a" both have the id 0'),
    ("model.merges", None, "model.merges must be an array"),
    ("model.merges", ["a t", "ab"], "model.merges[1]: a merge must be"),
    ("model.merges", [["a", 1]], "model.merges[0]: a merge must be"),
    ("model.merges", ["q q"], 'model.merges[0]: "qq" is not in the vocabulary'),
    ("added_tokens", [{"id": 5000}], "added_tokens: a token has no text"),
    ("added_tokens", [{"id": 5000, "content": "!"}], 'the token "!" has two ids, 0 and 5000'),
    ("normalizer", {"type": "NFKC"}, "normalizer: NFKC is not supported (only NFC, Prepend"),
    ("pre_tokenizer", {"type": "Whitespace"}, "pre_tokenizer: Whitespace is not supported (only"),
    ("pre_tokenizer", split("a"), "BPE needs a ByteLevel pre_tokenizer or model.byte_fallback"),
    (
        "pre_tokenizer",
        stages(byte_level(), split("a")),
        "Split after ByteLevel or Metaspace is not supported",
    ),
    ("pre_tokenizer", stages(*[split("a")] * 17), "more than the limit of 16 stages"),
    ("pre_tokenizer", split("("), "the pattern is invalid: missing closing parenthesis"),
    ("pre_tokenizer", split("[a[bc]]"), "nested character classes"),
    ("pre_tokenizer", split("a", "Contiguous"), "the Split behavior Contiguous is not supported"),
    ("decoder", {"type": "WordPiece"}, "decoder: WordPiece is not supported (only ByteLevel)"),
    ("post_processor", {"type": "BertProcessing"}, "BertProcessing is not supported"),
    ("post_processor", template(["<s>"], [], {}), 'special_tokens has no ids for "<s>"'),
    ("post_processor", template(["<s>"], [], {"<s>": 9999}), '"<s>" is not in the vocabulary'),
]
PIECE_FAULTS = [
    ("model.ignore_merges", True, "ignore_merges is supported only in byte-level BPE"),
    ("model.vocab", {"<unk>": 0, "<s>": 1, "</s>": 2}, "byte_fallback needs the token <0x00>"),
    ("normalizer", {"type": "Replace", "pattern": {"Regex": " +"}}, 'Replace: only a "String"'),
    ("normalizer.normalizers", [{"type": "NFC"}] * 9, "more than the limit of 8 steps"),
    ("pre_tokenizer", metaspace("twice", False), "the prepend_scheme twice is not supported"),
    ("pre_tokenizer", {"type": "Metaspace", "replacement": "_"}, "replacement must be"),
    ("decoder", metaspace("first", False), "decoder: this Metaspace is not supported"),
    ("decoder.decoders", [{"type": "CTC"}], "decoder: this CTC is not supported"),
    ("decoder", None, "decoder: this null is not supported"),
]
ALL_FAULTS = FAULTS + PIECE_FAULTS


@pytest.mark.parametrize("fault", ALL_FAULTS, ids=[row[2] for row in ALL_FAULTS])
def test_a_faulty_file_is_refused_by_name(tmp_path, fault):
    field, value, message = fault

    def edit(spec):
        if fault in PIECE_FAULTS:
            sentencepiece(spec, normalizer=copy.deepcopy(LLAMA2_NORMALIZER))
        *parents, name = field.split(".")
        functools.reduce(dict.get, parents, spec)[name] = value

    path = write_style(tmp_path, edit)
    result = subprocess.run([DRIVER, path], input="", capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith(f"{path}: ")
    assert message in result.stderr
