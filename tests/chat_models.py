"""Tiny Llama-family folders with random weights and a chat template."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

from mpdl_jax.models.families import parse_architecture
from mpdl_jax.models.tensors import tensor_shapes
from tests.tiny import WORDS

CHAT = (
    "{% if messages[0].role != 'system' %}<s>system\nyou are good</s>\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SIZES = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
}


def write_tokenizer(folder, chat=CHAT, sentencepiece=False):
    """Returns the size of its vocabulary. <s>, </s> and <stop> are 0, 1 and 2."""
    folder.mkdir(parents=True, exist_ok=True)
    texts, special = [f"{word} {word}" for word in (*WORDS, "system", "user", "assistant")], ["<s>", "</s>", "<stop>"]
    if sentencepiece:
        bpe, alphabet = tokenizers.SentencePieceBPETokenizer(), [*map(chr, range(32, 127)), "\n", "É"]
        bpe.train_from_iterator(texts, 1000, 1, [*special, "<unk>"], initial_alphabet=alphabet, show_progress=False)
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator(texts, 1000, min_frequency=1, special_tokens=special, show_progress=False)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    bpe.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": chat}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    return bpe.get_vocab_size()


def write_chat_model(folder, chat=CHAT, sentencepiece=False, sharpness=1, **changes):
    """Adapters cannot make the logits larger, so a base that they are to teach well needs a `sharpness` above 1."""
    config = SIZES | {"vocab_size": write_tokenizer(folder, chat, sentencepiece)} | changes
    (folder / "config.json").write_text(json.dumps(config))
    rng, shapes = np.random.default_rng(0), tensor_shapes(parse_architecture(config, folder))
    tensors = {
        "model." * ("lm_head" not in name) + name: np.float32(rng.normal("norm" in name, 0.2, shape))
        for name, shape in shapes.items()
    }
    tensors["model.norm.weight"] *= sharpness
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
