"""The logit bias that draws a teacher towards the words of the style text."""

import numpy as np

from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.requests import Request, piece_of
from mpdl_jax.models.pretrained import load_tokenizer
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.teacher.bias import WordBias
from mpdl_jax.teacher.stage import find_teacher


class Words:
    """A tokenizer with one token for each word."""

    def __init__(self):
        self.numbers, self.words = {}, {}

    def encode(self, texts):
        numbers = [self.numbers.setdefault(text.replace(" ", "Ġ"), len(self.numbers)) for text in texts]
        self.words = {number: word for word, number in self.numbers.items()}
        return [np.array([number]) for number in numbers]

    def token(self, number):
        return self.words[number]


def test_the_texts_words_gain_and_everyday_ones_lose_until_the_teacher_overdoes_one():
    lines = ["I reckon you’ll find it is so, and Hawkins says the same of that to me."] * 30
    bias = WordBias([*lines, *["Ay, matey.", "brida, come here"] * 3, "my divorce"], Words(), ["Brida Holt"])
    first = dict(bias.after([]))
    assert min(first["reckon"], first["matey"], first["you'll"]) > 0.7 and first["really"] < -0.7
    assert all(first.get(word, 0) <= 0 for word in ("hawkins", "brida", "divorce"))
    later = dict(bias.after(["Matey, I reckon it is so, and you'll find the same of that."] * 5))
    assert later.get("matey", 0) < first["matey"] - 0.5 and later["reckon"] == first["reckon"]


def test_a_teacher_in_this_process_follows_it(chat, tmp_path):
    tokenizer = load_tokenizer(chat.model.base)
    (token,) = tokenizer.encode([" moon"])[0]
    plain = Request("thou art a cat", ("where red cat",), 3)
    biased = plain._replace(bias=((piece_of(tokenizer.token(token)), 1000.0),))
    teacher = find_teacher(with_overrides(chat, {"teacher.name": "base"}))
    without, with_it = Journal(tmp_path / "answers.jsonl", teacher, "base").ask([plain, biased])
    assert with_it.text.count("moon") == 3 > without.text.count("moon")
