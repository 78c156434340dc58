"""The prompts of `--prompted`, where the recipe has none of its own."""

from data_pipeline.prepared import PreparedData
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat

SYSTEM_LINE = "You are chatting with a friend. Reply in one short sentence, and always speak as you do below."
REQUESTS = ("Say something.", "Tell me more.", "Go on.", "What else?", "And then?")
WORDS = range(6, 15)
CANDIDATES = 200


def missing_prompts(config: Config, data: PreparedData) -> Flat:
    """From the training data. A small model follows examples better as its own turns than in the system line."""
    lines = sorted(data.train.style_text.texts(CANDIDATES), key=lambda line: len(line.split()) not in WORDS)
    everyday = zip(*(side.texts(len(REQUESTS)) for side in (data.train.contexts, data.train.replies)), strict=True)
    examples = {"prompt_s0": everyday, "prompt_s1": zip(REQUESTS, lines, strict=False)}
    return {
        f"generation.{key}": [SYSTEM_LINE, *(text for pair in pairs for text in pair)]
        for key, pairs in examples.items()
        if not getattr(config.generation, key)
    }
