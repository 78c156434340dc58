"""A tiny GPT-2 folder with random weights, for tests that need a base model."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

WORDS = [
    "the",
    "a",
    "I",
    "you",
    "we",
    "it",
    "is",
    "are",
    "do",
    "not",
    "what",
    "where",
    "how",
    "yes",
    "no",
    "like",
    "love",
    "know",
    "think",
    "go",
    "see",
    "have",
    "good",
    "cat",
    "dog",
    "bird",
    "fish",
    "tree",
    "rain",
    "sun",
    "moon",
    "red",
    "blue",
    "green",
    "gold",
    "thou",
    "thee",
    "thy",
    "art",
    "dost",
    "hath",
    "aye",
    "nay",
    "indeed",
    "please",
    "lol",
    "haha",
]


def tiny_tensors(layers=2, width=32, vocabulary=400, positions=128, seed=0, scale=0.08):
    """Weights under transformers' names, without its `transformer.` prefix."""
    rng = np.random.default_rng(seed)
    shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in dense.items():
            shapes[f"h.{layer}.{name}.weight"] = (inputs * width, outputs * width)
            shapes[f"h.{layer}.{name}.bias"] = (outputs * width,)
        for name in ("ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"):
            shapes[f"h.{layer}.{name}"] = (width,)
    return {
        name: (rng.normal(0, scale, shape) + ("ln_" in name and "weight" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_tiny_model(folder, layers=2, width=32):
    """Each of WORDS is one token, with or without a space before it; other text falls apart into bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([f"{word} {word}" for word in WORDS], 1000, min_frequency=1, show_progress=False)
    bpe.add_special_tokens(["<|endoftext|>"])
    bpe.save(str(folder / "tokenizer.json"))
    vocabulary = bpe.get_vocab_size()
    config = {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": 4, "n_positions": 128}
    config |= {"vocab_size": vocabulary, "bos_token_id": vocabulary - 1, "eos_token_id": vocabulary - 1}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = tiny_tensors(layers, width, vocabulary, seed=0, scale=0.08)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_tiny_bert(folder, width=16):
    folder.mkdir(parents=True)
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(word.lower() for word in WORDS)])
    )
    (folder / "config.json").write_text(
        json.dumps({"model_type": "bert", "hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2})
    )
    rng, layer = np.random.default_rng(0), "encoder.layer.0"
    tensors = {
        f"embeddings.{name}_embeddings.weight": rng.normal(0, 0.3, (128, width))
        for name in ("word", "position", "token_type")
    }
    dense = [
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "intermediate.dense",
        "output.dense",
    ]
    for name in ["pooler.dense", *(f"{layer}.{part}" for part in dense)]:
        tensors |= {f"{name}.weight": rng.normal(0, 0.2, (width, width)), f"{name}.bias": np.zeros(width)}
    tensors |= {"cls.seq_relationship.weight": rng.normal(0, 0.2, (2, width)), "cls.seq_relationship.bias": np.zeros(2)}
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        tensors |= {f"{name}.LayerNorm.gamma": np.ones(width), f"{name}.LayerNorm.beta": np.zeros(width)}
    save_file(tensors, folder / "model.safetensors")
    return folder
