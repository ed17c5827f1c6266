"""Writes expected/*.json: what Hugging Face `transformers` computes, in fp32, for each test model.

The tests need no PyTorch, so run this only after changing models.py or the prompts below:

    python3 -m venv /tmp/reference && /tmp/reference/bin/pip install torch transformers
    PYTHONPATH=tests /tmp/reference/bin/python -m support.make_reference [NAME...]

A case holds a prompt's ids, its greedy continuation, the log-probability of every token but the
first, and the five likeliest tokens at each greedy step. Greedy text ends before the first step
whose two best tokens are close enough for rounding to swap them.

The engine holds matrices in bf16, so the reference's are rounded too. That changes only GPT-2,
whose checkpoint is fp32. The script prints how far each of the engine's roundings moves the
reference, as a guide to tolerances.
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import tokenizers
import torch
import transformers
from support.models import REAL_MODELS, VARIANTS, WORDS, write_model
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.pytorch_utils import Conv1D

EXPECTED = Path(__file__).parent / "expected"
MAX_GREEDY_TOKENS = 16
MIN_GREEDY_TOKENS = 8
MIN_MARGIN = 0.3  # between the two best log-probabilities of a greedy step

STATIONS = ["Alder", "Birch", "Cedar", "Damson", "Elm", "Fir", "Gorse", "Hazel", "Ivy", "Juniper"]
QUESTIONS = [
    "What is the capital of Italy?",
    "Which is the largest planet in the solar system?",
    "What is the chemical symbol for gold?",
    "Who wrote the play Romeo and Juliet?",
]


def timetable(line_count: int) -> str:
    lines = [
        f"Train {number + 1} leaves {STATIONS[number % 10]} at {6 + number // 2}:{number % 2 * 3}0 "
        f"and stops in {STATIONS[(number + 3) % 10]}.\n"
        for number in range(line_count)
    ]
    return "".join(lines)


def chat(question: str) -> list:
    return [{"role": "user", "content": question}]


def numbered(text: str):
    return (f"{text} {number}{word}" for number in range(10) for word in WORDS)


def prompts(name: str) -> dict:
    """The candidates for each case."""
    if name in VARIANTS:
        return {
            "short": numbered("Hello world"),
            "long": numbered(timetable(9)),
            "chat": map(chat, numbered("Où est la gare ? 🚉")),
        }
    cases = {
        "fact": [
            "The capital of France is",
            "The days of the week are Monday, Tuesday,",
            "January, February, March,",
        ],
        "count": ["one, two, three, four,", "1, 2, 3, 4, 5,"],
        "code": (
            "def add(a, b):\n    return a + b\n\n" * count + "def add(" for count in (2, 4, 6)
        ),
        "accents": ("Café, naïve, 東京 🙂. " * count + "Café," for count in (2, 3, 4)),
        "long": (timetable(count) for count in (24, 25)),
    }
    if name == "smollm2":
        cases["chat"] = map(chat, QUESTIONS)
    return cases


def to_bf16(tensor):
    return tensor.bfloat16().float()


def attention_over_bf16_cache(module, query, key, value, *arguments, **options):
    return sdpa_attention_forward(
        module, query, to_bf16(key), to_bf16(value), *arguments, **options
    )


@contextmanager
def engine_rounding(model, round_inputs: bool):
    """Rounds the KV cache as every back end does, and products' inputs as AVX-512 BF16 does."""
    transformers.AttentionInterface.register("bf16_cache", attention_over_bf16_cache)
    transformers.AttentionMaskInterface.register("bf16_cache", sdpa_mask)
    model.set_attn_implementation("bf16_cache")
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: to_bf16(inputs[0]))
        for module in model.modules()
        if round_inputs and isinstance(module, torch.nn.Linear | Conv1D)
    ]
    yield
    for hook in hooks:
        hook.remove()
    model.set_attn_implementation("sdpa")


def load(source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="sdpa", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


def round_matrices(model) -> bool:
    """Returns whether any changed."""
    matrices = [weight for weight in model.parameters() if weight.dim() == 2]
    changed = any(not torch.equal(weight, to_bf16(weight)) for weight in matrices)
    for weight in matrices:
        weight.copy_(to_bf16(weight))
    return changed


def token_logprobs(model, ids: list):
    logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]]


def rounded(values) -> list:
    return [round(value, 4) for value in values.tolist()]


def greedy_steps(model, prompt_ids: list) -> list:
    """Each step's five likeliest tokens, for as long as the first is a safe winner."""
    steps, cache, inputs = [], None, torch.tensor([prompt_ids])
    while len(steps) < MAX_GREEDY_TOKENS:
        output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        top = output.logits[0, -1].log_softmax(-1).topk(5)
        if top.values[0] - top.values[1] < MIN_MARGIN:
            break
        steps.append(top)
        cache, inputs = output.past_key_values, top.indices[None, :1]
    return steps


def make_case(model, tokenizer, prompt) -> dict:
    if isinstance(prompt, str):
        prompt_ids = tokenizer(prompt)["input_ids"]
    else:
        prompt_ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    steps = greedy_steps(model, prompt_ids)
    greedy_ids = [int(step.indices[0]) for step in steps]
    return {
        "prompt": prompt,
        "prompt_ids": prompt_ids,
        "greedy_ids": greedy_ids,
        "greedy_text": tokenizer.decode(greedy_ids, skip_special_tokens=True),
        "logprobs": rounded(token_logprobs(model, prompt_ids + greedy_ids)),
        "top_ids": [step.indices.tolist() for step in steps],
        "top_logprobs": [rounded(step.values) for step in steps],
    }


def choose_case(model, tokenizer, candidates) -> dict:
    """Takes the most varied greedy text: a random model soon repeats itself, a weak test."""
    cases = (make_case(model, tokenizer, prompt) for prompt in candidates)
    long_enough = (case for case in cases if len(case["greedy_ids"]) >= MIN_GREEDY_TOKENS)
    return max(long_enough, key=lambda case: len(set(case["greedy_ids"])))


def print_error(label: str, model, cases: dict):
    differences = [
        token_logprobs(model, case["prompt_ids"] + case["greedy_ids"])
        - torch.tensor(case["logprobs"])
        for case in cases.values()
    ]
    errors = torch.cat(differences).abs()
    print(f"{label}: largest error {errors.max():.4f}, mean {errors.mean():.5f}")


def format_json(value, indent="") -> str:
    """A line for each member of an object, and no line breaks in an array."""
    if not isinstance(value, dict):
        return json.dumps(value, separators=(",", ":"))
    inner = indent + " "
    members = [f'{inner}"{key}": {format_json(member, inner)}' for key, member in value.items()]
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def write_reference(name: str, source):
    model, tokenizer = load(source), transformers.AutoTokenizer.from_pretrained(source)
    weights_changed = round_matrices(model)
    cases = {case: choose_case(model, tokenizer, texts) for case, texts in prompts(name).items()}
    with engine_rounding(model, round_inputs=False):
        print_error(f"{name}, bf16 KV cache", model, cases)
    with engine_rounding(model, round_inputs=True):
        print_error(f"{name}, bf16 KV cache and inputs", model, cases)
    if weights_changed:
        print_error(f"{name}, unrounded weights", load(source), cases)
    versions = {module.__name__: module.__version__ for module in (transformers, torch, tokenizers)}
    EXPECTED.mkdir(exist_ok=True)
    text = format_json({"versions": versions, "cases": cases})
    (EXPECTED / f"{name}.json").write_text(text + "\n")


def main():
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or [*VARIANTS, *REAL_MODELS]:
            write_reference(name, REAL_MODELS.get(name) or write_model(name, Path(folder) / name))


if __name__ == "__main__":
    main()
