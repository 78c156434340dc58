"""The server that one would write with transformers: `generate`, for one request at a time. FOLDER TYPE PORT"""

import sys
import threading
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModelForCausalLM, AutoTokenizer

PLAIN = {"min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beams": 1}  # As our server at temperature 0.


def main(folder: str, kind: str, port: str) -> None:
    app, busy = FastAPI(), threading.Lock()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, kind))

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": folder}]}

    @app.post("/v1/chat/completions")
    def complete(request: dict[str, Any]) -> dict[str, Any]:
        with busy, torch.inference_mode():
            inputs = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True, return_tensors="pt")
            made = model.generate(**inputs, do_sample=False, **PLAIN, max_new_tokens=request["max_tokens"])
            text = tokenizer.decode(made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return {"choices": [{"message": {"role": "assistant", "content": text}}]}

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
