"""The tokenizer and the detokenizer, against the `tokenizers` package."""

import copy
import functools
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from support.server import ROOT

DRIVER = ROOT / "build/asan/tests/support/tokenizer_driver"
REAL = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")


# --- Tokenizers of other styles, built on the first merges of GPT-2's


@functools.cache
def real_path(name):
    return Path(hf_hub_download(REAL[name], "tokenizer.json"))


def byte_level(use_regex=False, add_prefix_space=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": False,
        "use_regex": use_regex,
    }


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def stages(*members):
    return {"type": "Sequence", "pretokenizers": list(members)}


@functools.cache
def small_gpt2():
    model = json.loads(real_path("gpt2").read_text())["model"]
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level(use_regex=True),
        "post_processor": None,
        "decoder": byte_level(),
        "model": {
            "type": "BPE",
            "vocab": {token: id for token, id in model["vocab"].items() if id < 256 + 4000},
            "merges": model["merges"][:4000],
        },
    }


def add_token(spec, content, **flags):
    id = len(spec["model"]["vocab"]) + len(spec["added_tokens"])
    off = dict.fromkeys(["special", "lstrip", "rstrip", "single_word", "normalized"], False)
    spec["added_tokens"].append({"id": id, "content": content} | off | flags)
    return id


def template(before, after, ids):
    def special(names):
        return [{"SpecialToken": {"id": name, "type_id": 0}} for name in names]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*special(before), first, *special(after)],
        "pair": [first, second],
        "special_tokens": {
            name: {"id": name, "ids": [id], "tokens": [name]} for name, id in ids.items()
        },
    }


def llama3(spec):
    # With half of the merges gone, many words are reached only through ignore_merges.
    merges = [merge.split(" ") for merge in spec["model"]["merges"][:2000]]
    spec["model"] |= {"merges": merges, "ignore_merges": True}
    spec["pre_tokenizer"] = stages(split(LLAMA3_PATTERN), byte_level())
    begin = add_token(spec, "<|begin_of_text|>", special=True)
    for index in range(250):
        add_token(spec, f"<|reserved_special_token_{index}|>", special=True)
    processors = [byte_level(), template(["<|begin_of_text|>"], [], {"<|begin_of_text|>": begin})]
    spec["post_processor"] = {"type": "Sequence", "processors": processors}


def qwen(spec):
    spec["normalizer"] = {"type": "NFC"}
    spec["pre_tokenizer"] = stages(split(QWEN_PATTERN), byte_level())
    spec["post_processor"] = byte_level()
    add_token(spec, "<|im_start|>", special=True)
    add_token(spec, "<think>")
    add_token(spec, "</think>")


def added_token_flags(spec):
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "NFC"}]}
    ids = {name: add_token(spec, name, special=True) for name in ["<s>", "</s>"]}
    spec["post_processor"] = template(["<s>"], ["</s>", "</s>"], ids)
    add_token(spec, "<left>", lstrip=True)
    add_token(spec, "<right>", rstrip=True, special=True)
    add_token(spec, "<both>", lstrip=True, rstrip=True, normalized=True)
    add_token(spec, "lone", single_word=True)
    add_token(spec, "<s><s>")
    add_token(spec, "zig")
    add_token(spec, "zigzag", normalized=True)
    add_token(spec, "\u1ec7x", normalized=True)
    add_token(spec, "<｜用户｜>")
    add_token(spec, "café")
    add_token(spec, "é", id=spec["model"]["vocab"]["é"])


def prefix_space(spec):
    spec["pre_tokenizer"] = byte_level(use_regex=True, add_prefix_space=True)
    add_token(spec, "<s>", special=True)


def removing_splits(spec):
    spec["pre_tokenizer"] = stages(
        split(".", "Removed", kind="String"),
        split(r"\S+|[\r\n]", "Removed", invert=True),
        split(r"\p{Lu}*"),
        {"type": "Digits", "individual_digits": False},
        byte_level(),
    )


def unknown_bytes(spec, fuse):
    vocab = spec["model"]["vocab"]
    for index, spelling in enumerate("ðŁĺÐ"):
        vocab[f"<unk{index}>"] = vocab.pop(spelling)
    merges = [merge for merge in spec["model"]["merges"] if set(merge.split(" ")) <= vocab.keys()]
    spec["model"] |= {"merges": merges, "unk_token": "<unk0>", "fuse_unk": fuse}


STYLES = {
    "llama3": llama3,
    "qwen": qwen,
    "added_token_flags": added_token_flags,
    "prefix_space": prefix_space,
    "removing_splits": removing_splits,
    "unknown": functools.partial(unknown_bytes, fuse=False),
    "fused_unknown": functools.partial(unknown_bytes, fuse=True),
}


def write_style(folder, edit):
    spec = copy.deepcopy(small_gpt2())
    edit(spec)
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(spec))
    return path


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
SPACES = [*" \t\n\r\v\f\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff"]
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
    texts = ["", " ", "\0", *PHRASES, *(random_text(rng, pair.added) for _ in range(1500))]
    pair.check_encoding(texts, special)


@pytest.mark.parametrize("skip", [True, False])
def test_streamed_pieces_are_utf8_and_join_to_the_decoded_text(pair, skip):
    rng = random.Random(skip)
    size = pair.oracle.get_vocab_size()
    # Single bytes come first in every vocabulary, and added tokens first or last.
    ranges = [range(size), range(300), range(300), range(size - 12, size + 3)]
    sequences = [
        [rng.choice(rng.choice(ranges)) for _ in range(rng.randrange(30))] for _ in range(800)
    ]
    sequences += [pair.oracle.encode(random_text(rng, pair.added)).ids for _ in range(200)]
    for ids, pieces in zip(sequences, pair.decode(sequences, skip), strict=True):
        assert "".join(pieces) == pair.oracle.decode(ids, skip_special_tokens=skip), ids


def test_an_emoji_waits_for_its_last_byte():
    pair = Pair(real_path("gpt2"))
    ids = [pair.oracle.token_to_id(byte) for byte in "ðŁĺĢ"]
    assert pair.decode([ids, ids[:3], [-1, 2**31 - 1]], skip=True) == [
        ["", "", "", "😀", ""],
        ["", "", "", "\ufffd"],
        ["", "", ""],
    ]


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
    ("model.type", "Unigram", "model: Unigram is not supported (only byte-level BPE)"),
    ("model.byte_fallback", True, "SentencePiece-style BPE (byte_fallback) is not supported"),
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
    ("normalizer", {"type": "NFKC"}, "normalizer: NFKC is not supported (only NFC)"),
    ("pre_tokenizer", {"type": "Metaspace"}, "pre_tokenizer: Metaspace is not supported (only"),
    ("pre_tokenizer", split("a"), "the last stage must be ByteLevel"),
    ("pre_tokenizer", stages(byte_level(), split("a")), "Split after ByteLevel is not supported"),
    ("pre_tokenizer", stages(*[split("a")] * 17), "more than the limit of 16 stages"),
    ("pre_tokenizer", split("("), "the pattern is invalid: missing closing parenthesis"),
    ("pre_tokenizer", split("[a[bc]]"), "nested character classes"),
    ("pre_tokenizer", split("a", "Contiguous"), "the Split behavior Contiguous is not supported"),
    ("decoder", {"type": "WordPiece"}, "decoder: WordPiece is not supported (only ByteLevel)"),
    ("post_processor", {"type": "BertProcessing"}, "BertProcessing is not supported"),
    ("post_processor", template(["<s>"], [], {}), 'special_tokens has no ids for "<s>"'),
    ("post_processor", template(["<s>"], [], {"<s>": 9999}), '"<s>" is not in the vocabulary'),
]


@pytest.mark.parametrize(("field", "value", "message"), FAULTS, ids=[row[2] for row in FAULTS])
def test_a_faulty_file_is_refused_by_name(tmp_path, field, value, message):
    def edit(spec):
        *parents, name = field.split(".")
        functools.reduce(dict.get, parents, spec)[name] = value

    path = write_style(tmp_path, edit)
    result = subprocess.run([DRIVER, path], input="", capture_output=True, text=True)
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith(f"{path}: ")
    assert message in result.stderr
