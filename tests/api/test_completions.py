"""What each field of a completion request does. In the tiny tokenizer a byte's id is its value."""

import math

import pytest
from support.models import BOS_ID, EOS, EOS_ID, TURN_END_ID, VOCAB_SIZE
from support.schemas import CheckedServer, saying

PATH = "/v1/completions"


def choice(server, prompt="hi", **fields) -> dict:
    return server.complete(prompt, return_token_ids=True, **fields)["choices"][0]


def ids(server, prompt="hi", **fields) -> list[int]:
    return choice(server, prompt, ignore_eos=True, **fields)["token_ids"]


def pieces(server, **fields) -> list[str]:
    events = server.answer(PATH, prompt="hi", stream=True, **fields)
    return [event["choices"][0]["text"] for event in events]


@pytest.fixture(scope="module")
def words(front) -> list[int]:
    tokens = front.answer("/tokenize", prompt=" one two three", add_special_tokens=False)["tokens"]
    assert len(tokens) == 3
    return tokens


def test_the_reply(front):
    reply = front.complete("hi", model="alias", ignore_eos=True)
    assert (reply["model"], reply["choices"][0]["finish_reason"]) == ("tiny", "length")
    assert reply["usage"] == {
        "prompt_tokens": 3,
        "completion_tokens": 16,
        "total_tokens": 19,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_a_character_that_spans_tokens_is_streamed_whole(front):
    fields = saying(*"😀".encode())
    assert pieces(front, **fields) == ["", "", "", "😀"]
    assert choice(front, **fields)["text"] == "😀"
    assert "".join(pieces(front, **fields | {"max_tokens": 3})) == "\N{REPLACEMENT CHARACTER}"


def test_a_nul_and_a_padding_id_can_be_sampled(front):
    assert choice(front, **saying(0, VOCAB_SIZE - 1, ord("x")))["text"] == "\0x"


def test_no_piece_of_a_stop_string_is_streamed(front, words):
    assert pieces(front, stop="two th", **saying(*words)) == [" one", " ", ""]
    assert pieces(front, stop=["two x"], **saying(*words)) == [" one", " ", "two three"]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": ["three", "e t"]}, " on", "e t"),
        ({"stop": "two th", "include_stop_str_in_output": True}, " one two th", "two th"),
        ({"stop": ["one", "three"], "min_tokens": 2}, " one two ", "three"),
    ],
)
def test_stop_strings(front, words, fields, text, reason):
    result = choice(front, **saying(*words), **fields)
    assert [result[key] for key in ("text", "finish_reason", "stop_reason")] == [
        text,
        "stop",
        reason,
    ]


def test_stop_token_ids(front):
    result = choice(front, stop_token_ids=[ord("b")], ignore_eos=True, **saying(*b"abc"))
    assert [result[key] for key in ("text", "token_ids", "stop_reason")] == ["a", [97, 98], 98]


def test_each_listed_end_of_sequence_token_stops(tiny_model):
    with CheckedServer(tiny_model("llama")) as server:
        for token in EOS_ID, TURN_END_ID:
            fields = saying(ord("a"), token, ord("b"))
            stopped = choice(server, **fields)
            assert (stopped["text"], stopped["finish_reason"]) == ("a", "stop")
            assert stopped["stop_reason"] is None
            assert choice(server, ignore_eos=True, **fields)["text"] == "ab"


def test_min_tokens_holds_back_the_end(front):
    tokens = choice(front, logit_bias={EOS_ID: 100}, min_tokens=3)["token_ids"]
    assert tokens.index(EOS_ID) == 3


def test_skip_special_tokens(front):
    fields = saying(EOS_ID, ord("a")) | {"ignore_eos": True}
    assert choice(front, **fields)["text"] == "a"
    assert choice(front, skip_special_tokens=False, **fields)["text"] == EOS + "a"


def test_max_completion_tokens_beats_max_tokens(front):
    assert len(ids(front, max_tokens=9, max_completion_tokens=2)) == 2


def test_the_default_length_yields_to_the_context(front):
    assert len(ids(front, [1] * 253)) == 3


def test_seeds(front):
    def sample(seed):
        return ids(front, temperature=2, seed=seed, max_tokens=8)

    assert sample(5) == sample(5)
    assert sample(2**53) != sample(2**53 + 1)
    assert sample(None) != sample(None)


def test_a_batch_with_n_gives_each_prompt_its_own_choices(front):
    fields = {"n": 2, "seed": 1, "temperature": 2, "max_tokens": 5, "ignore_eos": True}
    batch = front.complete(["hi", [BOS_ID, 7, 8, 9]], **fields)
    alone = [front.complete(prompt, **fields)["choices"] for prompt in ("hi", [BOS_ID, 7, 8, 9])]
    texts = [item["text"] for item in batch["choices"]]
    assert texts == [item["text"] for item in alone[0] + alone[1]] and len(set(texts)) == 4
    assert [item["index"] for item in batch["choices"]] == [0, 1, 2, 3]
    assert (batch["usage"]["prompt_tokens"], batch["usage"]["completion_tokens"]) == (7, 20)


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_filter_is_greedy(front, fields):
    hot = {"temperature": 5, "seed": 1, "max_tokens": 6}
    assert ids(front, **hot, **fields) == ids(front, max_tokens=6) != ids(front, **hot)


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_breaks_a_near_tie(front, name):
    """The bias puts `a` ahead of `b` by 1 at the second token, where `a` has been said once."""
    scored = front.complete([[1, 97, 97], [1, 97, 98]], echo=True, logprobs=0, max_tokens=0)
    a, b = (item["logprobs"]["token_logprobs"][2] for item in scored["choices"])
    fields = {"logit_bias": {97: 50, 98: 50 + a - b - 1}, "max_tokens": 2}
    assert ids(front, [1], **fields) == [97, 97]
    assert ids(front, [1], **fields, **{name: 1.5}) == [97, 98]


def test_echo_scores_the_prompt_even_when_it_is_cached(front):
    prompt = list(range(40, 80))
    first, second = (choice(front, prompt, echo=True, logprobs=1, max_tokens=1) for _ in range(2))
    scores = first["logprobs"]
    assert first == second and first["text"].startswith(bytes(prompt).decode())
    assert [len(values) for values in scores.values()] == [41] * 4
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    assert scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


def test_echo_offsets_count_characters(front):
    result = choice(front, "é the", echo=True, logprobs=0, **saying(ord("x")))
    assert result["text"] == "é thex"
    assert result["logprobs"]["text_offset"] == [0, 0, 0, 1, 5]
    assert result["logprobs"]["tokens"][1:] == [r"bytes:\xc3", r"bytes:\xa9", " the", "x"]


def test_echo_with_no_output(front):
    reply = front.complete("hi", echo=True, max_tokens=0)
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("hi", 0)


def test_logprobs_come_from_the_raw_logits(front):
    fields = {"logprobs": 20, "max_tokens": 1, "return_tokens_as_token_ids": True}
    plain = choice(front, **fields)["logprobs"]["top_logprobs"][0]
    biased = choice(front, logit_bias={1: 100}, **fields)["logprobs"]["top_logprobs"][0]
    assert len(plain) == 20 and sum(map(math.exp, plain.values())) < 1
    assert biased == plain | {"token_id:1": biased["token_id:1"]}


def test_a_stream_joins_to_the_whole_reply(front):
    fields = {"prompt": ["hi", "ho"], "seed": 3, "max_tokens": 5, "logprobs": 2, "echo": True}
    whole = front.answer(PATH, **fields)
    *events, last = front.answer(
        PATH, stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for expected in whole["choices"]:
        own = [e["choices"][0] for e in events if e["choices"][0]["index"] == expected["index"]]
        assert "".join(chunk["text"] for chunk in own) == expected["text"]
        assert [chunk["finish_reason"] for chunk in own[:-1]] == [None] * (len(own) - 1)
        assert own[-1]["finish_reason"] == expected["finish_reason"]
        for key, values in expected["logprobs"].items():
            assert [value for chunk in own for value in chunk["logprobs"][key]] == values


def test_usage_is_streamed_only_on_request(front):
    def counts(**options):
        events = front.answer(
            PATH, prompt="hi", stream=True, stream_options=options, **saying(1, 2)
        )
        return [event.get("usage", {}).get("completion_tokens") for event in events]

    assert counts() == [None, None]
    assert counts(include_usage=True) == [None, None, 2]
    assert counts(include_usage=True, continuous_usage_stats=True) == [1, 2, 2]


@pytest.mark.parametrize(
    ("prompt", "fields", "kept"),
    [
        ("xyz", {}, [BOS_ID, *b"xyz"]),
        ("xyz", {"add_special_tokens": False}, [*b"xyz"]),
        ("xyz", {"truncate_prompt_tokens": 3}, [BOS_ID, *b"yz"]),
        ("xyz", {"truncate_prompt_tokens": 9}, [BOS_ID, *b"xyz"]),
        ("xyz", {"truncate_prompt_tokens": 2, "truncation_side": "right"}, [BOS_ID, *b"x"]),
        ([BOS_ID, 1, 2], {"truncate_prompt_tokens": 2}, [1, 2]),
        ("x" * 900 + "z", {"truncate_prompt_tokens": -1}, [BOS_ID, *b"x" * 252, *b"z"]),
    ],
    ids=range(7),
)
def test_the_prompts_tokens(front, prompt, fields, kept):
    assert choice(front, prompt, max_tokens=2, **fields)["prompt_token_ids"] == kept


def test_a_truncated_prompt_is_echoed_as_it_ran(front):
    fields = {"truncate_prompt_tokens": 2, "add_special_tokens": False, "max_tokens": 0}
    assert choice(front, "xyz", echo=True, **fields)["text"] == "yz"


def test_resetting_the_prefix_cache(front):
    def cached():
        usage = front.complete([9] * 40, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert front.post("/reset_prefix_cache").json() == {"success": True}
    assert [cached(), cached()] == [0, 32]
