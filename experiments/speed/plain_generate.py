"""The script that one would write with transformers: greedy answers to a file's lines. FOLDER TYPE FILE TOKENS"""

import sys
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 64
PLAIN = {"do_sample": False, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beams": 1}


@torch.inference_mode()
def main(folder: str, kind: str, file: str, tokens: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, kind))
    lines = iter(sorted(Path(file).read_text(encoding="utf-8").splitlines(), key=len))
    while chats := [[{"role": "user", "content": line}] for line in islice(lines, BATCH)]:
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        made = model.generate(**inputs, **PLAIN, max_new_tokens=int(tokens))
        print(*tokenizer.batch_decode(made[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
