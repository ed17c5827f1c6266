"""Tiny seeded models in Hugging Face's layout, the same on every machine.

Every number comes from an integer hash of its tensor's name, and is one that bf16 and fp16 hold
exactly. Scales are far from a trained model's on purpose: attention is sharp and norms and biases
are far from neutral, so a mistake in any of them moves the logits.

All share one byte-level tokenizer, in which a byte's id is its value. The "llama3" one adds BOS.
"""

import itertools
import json
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
REAL_MODELS = {"smollm2": SMOLLM2, "gpt2-124m": GPT2}

VOCAB_SIZE = 331  # rows of the embedding: a prime, so that no number of ranks divides it
TOKEN_COUNT = 308  # ids from here on are padding, with no text
BOS_ID, EOS_ID, TURN_START_ID, TURN_END_ID = range(TOKEN_COUNT - 4, TOKEN_COUNT)
BOS, EOS, TURN_START, TURN_END = "<|begin|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"

# Each of these words, and each of its prefixes, is a token.
WORDS = [" the", " of", " and", " to", " in", " is", " one", " two", " three", " capital"]
WORDS += [" world", "Hello", "user", "ing", "assistant"]

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Variant:
    config: dict
    dtype: str  # as safetensors spells it
    shard_count: int = 1
    adds_bos: bool = False


LLAMA_DEFAULTS = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
}

VARIANTS = {
    "llama": Variant(
        LLAMA_DEFAULTS
        | {
            "hidden_size": 384,
            "intermediate_size": 160,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "rope_theta": 100000.0,
            "rope_scaling": None,
            "tie_word_embeddings": True,
            "eos_token_id": [EOS_ID, TURN_END_ID],
        },
        "BF16",
    ),
    # Wavelengths run from 6 to 7,000 positions: some are kept, some blended and some stretched.
    "llama3": Variant(
        LLAMA_DEFAULTS
        | {
            "hidden_size": 80,
            "intermediate_size": 142,
            "num_hidden_layers": 3,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 24,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 2000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
            "tie_word_embeddings": False,
        },
        "F16",
        shard_count=3,
        adds_bos=True,
    ),
    "llama-bias": Variant(
        LLAMA_DEFAULTS
        | {
            "hidden_size": 128,
            "intermediate_size": 100,
            "num_attention_heads": 4,
            "rms_norm_eps": 1e-2,
            "rope_scaling": {"type": "linear", "factor": 4.0},
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": False,
        },
        "BF16",
    ),
    # The window is far shorter than the long prompt, and ends in mid-block.
    "mistral": Variant(
        LLAMA_DEFAULTS
        | {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "hidden_size": 128,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "sliding_window": 21,
            "tie_word_embeddings": False,
        },
        "BF16",
        adds_bos=True,
    ),
    "qwen2": Variant(
        LLAMA_DEFAULTS
        | {
            "architectures": ["Qwen2ForCausalLM"],
            "model_type": "qwen2",
            "hidden_size": 256,
            "intermediate_size": 96,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rope_theta": 1000000.0,
            "use_sliding_window": False,
            "sliding_window": 8,
            "max_window_layers": 1,
            "tie_word_embeddings": True,
        },
        "BF16",
    ),
    "qwen3": Variant(
        LLAMA_DEFAULTS
        | {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "hidden_size": 96,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "rope_theta": 1000000.0,
            "layer_types": ["full_attention"] * 2,
            "tie_word_embeddings": True,
        },
        "BF16",
    ),
    "gpt2": Variant(
        {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "vocab_size": VOCAB_SIZE,
            "n_embd": 64,
            "n_head": 4,
            "n_layer": 2,
            "n_positions": 512,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "bos_token_id": BOS_ID,
            "eos_token_id": EOS_ID,
        },
        "F32",
    ),
}


def noise(name: str, shape: tuple, deviation: float, mean: float = 0.0) -> np.ndarray:
    """Uniform values that depend only on the arguments, cut to bf16's eight significant bits."""
    bits = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()) << 32)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        bits *= np.uint64(multiplier)
        bits ^= bits >> np.uint64(29)
    unit = (bits >> np.uint64(56)).astype(np.float64) / 127.5 - 1
    values = (mean + unit * (deviation * math.sqrt(3))).astype(np.float32)
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32).reshape(shape)


class Weights(dict):
    """Tensors by name. A gain is the deviation of a layer's outputs for inputs of deviation 1."""

    def add(self, name, shape, deviation, mean=0.0):
        self[name] = noise(name, shape, deviation, mean)

    def add_linear(self, name, inputs, outputs, gain, bias=False, transposed=False):
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        self.add(f"{name}.weight", shape, gain / math.sqrt(inputs))
        if bias:
            self.add(f"{name}.bias", (outputs,), 0.2)

    def add_norm(self, name, size, bias=False):
        self.add(f"{name}.weight", (size,), 0.3, mean=1.0)
        if bias:
            self.add(f"{name}.bias", (size,), 0.1)


def llama_weights(config: dict) -> Weights:
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim", hidden // heads)
    queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    weights = Weights()
    weights.add_linear("model.embed_tokens", hidden, VOCAB_SIZE, 2.0)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights.add_norm(f"{layer}.input_layernorm", hidden)
        weights.add_linear(f"{layer}.self_attn.q_proj", hidden, queries, 1.5, qkv_bias)
        weights.add_linear(f"{layer}.self_attn.k_proj", hidden, keys, 1.5, qkv_bias)
        weights.add_linear(f"{layer}.self_attn.v_proj", hidden, keys, 1.0, qkv_bias)
        if config["model_type"] == "qwen3":
            weights.add(f"{layer}.self_attn.q_norm.weight", (head_size,), 0.3, mean=1.5)
            weights.add_norm(f"{layer}.self_attn.k_norm", head_size)
        weights.add_linear(f"{layer}.self_attn.o_proj", queries, hidden, 0.5, attention_bias)
        weights.add_norm(f"{layer}.post_attention_layernorm", hidden)
        weights.add_linear(f"{layer}.mlp.gate_proj", hidden, intermediate, 1.0, mlp_bias)
        weights.add_linear(f"{layer}.mlp.up_proj", hidden, intermediate, 1.0, mlp_bias)
        weights.add_linear(f"{layer}.mlp.down_proj", intermediate, hidden, 1.0, mlp_bias)
    weights.add_norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        weights.add_linear("lm_head", hidden, VOCAB_SIZE, 2.0)
    return weights


def gpt2_weights(config: dict) -> Weights:
    """Named as save_pretrained does; the hub's own GPT-2 has no "transformer." before its names."""
    hidden = config["n_embd"]
    weights = Weights()
    weights.add_linear("transformer.wte", hidden, VOCAB_SIZE, 2.0)
    weights.add_linear("transformer.wpe", hidden, config["n_positions"], 2.0)
    for index in range(config["n_layer"]):
        layer = f"transformer.h.{index}"
        weights.add_norm(f"{layer}.ln_1", hidden, bias=True)
        weights.add_norm(f"{layer}.ln_2", hidden, bias=True)
        for name, inputs, outputs, gain in [
            ("attn.c_attn", hidden, 3 * hidden, 1.5),
            ("attn.c_proj", hidden, hidden, 0.5),
            ("mlp.c_fc", hidden, 4 * hidden, 1.0),
            ("mlp.c_proj", 4 * hidden, hidden, 1.0),
        ]:
            weights.add_linear(f"{layer}.{name}", inputs, outputs, gain, bias=True, transposed=True)
    weights.add_norm("transformer.ln_f", hidden, bias=True)
    return weights


def make_weights(name: str) -> Weights:
    config = VARIANTS[name].config
    return gpt2_weights(config) if config["model_type"] == "gpt2" else llama_weights(config)


def tensor_bytes(values: np.ndarray, dtype: str) -> bytes:
    if dtype == "BF16":
        return (values.view(np.uint32) >> np.uint32(16)).astype("<u2").tobytes()
    stored = values.astype({"F16": "<f2", "F32": "<f4"}[dtype])
    assert np.array_equal(stored, values)
    return stored.tobytes()


def write_safetensors(path: Path, tensors: dict, dtype: str):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += tensor_bytes(values, dtype)
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_json(path: Path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_weights(folder: Path, weights: Weights, variant: Variant):
    count = variant.shard_count
    if count == 1:
        write_safetensors(folder / "model.safetensors", weights, variant.dtype)
        return
    weight_map = {}
    for index in range(count):
        file = f"model-{index + 1:05}-of-{count:05}.safetensors"
        shard = dict(list(weights.items())[index::count])
        write_safetensors(folder / file, shard, variant.dtype)
        weight_map |= dict.fromkeys(shard, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def make_bpe() -> dict:
    # Byte-level BPE spells a printable byte as itself, and the others in order from U+0100.
    substitutes = map(chr, itertools.count(0x100))
    letters = [
        letter if letter.isprintable() and letter != " " else next(substitutes)
        for letter in map(chr, range(256))
    ]
    vocabulary, merges = {letter: byte for byte, letter in enumerate(letters)}, []
    for word in WORDS:
        spelled = "".join(letters[byte] for byte in word.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in vocabulary:
                vocabulary[spelled[:end]] = len(vocabulary)
                merges.append([spelled[: end - 1], spelled[end - 1]])
    assert len(vocabulary) == BOS_ID
    return {"type": "BPE", "vocab": vocabulary, "merges": merges}


def make_bos_processor() -> dict:
    bos = {"SpecialToken": {"id": BOS, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {BOS: {"id": BOS, "ids": [BOS_ID], "tokens": [BOS]}},
    }


def make_tokenizer(adds_bos: bool) -> dict:
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    matching = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token_id, "content": content, "special": True} | matching
            for token_id, content in enumerate([BOS, EOS, TURN_START, TURN_END], BOS_ID)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": make_bos_processor() if adds_bos else None,
        "decoder": byte_level,
        "model": make_bpe(),
    }


def write_model(name: str, folder: Path) -> Path:
    """Writes the variant `name` into `folder`, and returns the folder."""
    variant = VARIANTS[name]
    folder.mkdir(parents=True, exist_ok=True)
    torch_dtype = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}[variant.dtype]
    write_json(folder / "config.json", variant.config | {"torch_dtype": torch_dtype})
    write_json(
        folder / "generation_config.json",
        {key: variant.config[key] for key in ("bos_token_id", "eos_token_id")},
    )
    write_weights(folder, make_weights(name), variant)
    write_json(folder / "tokenizer.json", make_tokenizer(variant.adds_bos))
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BOS,
            "eos_token": EOS,
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    )
    return folder
