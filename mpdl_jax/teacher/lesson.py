"""All that the teacher writes: real lines in plain words, replies in rounds, conversations, and the rival's replies."""

import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import count, islice
from statistics import median
from typing import TypeVar

from data_pipeline.batches import randomness
from data_pipeline.errors import UserError
from data_pipeline.prepared import PreparedData
from data_pipeline.text import words_of
from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.requests import Answer
from mpdl_jax.models.pretrained import BaseModel, load_tokenizer
from mpdl_jax.settings.config import Config, is_address
from mpdl_jax.teacher import prompts
from mpdl_jax.teacher.bias import WordBias
from mpdl_jax.teacher.choice import Chooser, Text, take_first
from mpdl_jax.teacher.faults import copyable, fault_of_paraphrase, fault_of_reply, spoken
from mpdl_jax.teacher.lines import marked_lines
from mpdl_jax.teacher.messages import Recall, everyday_messages, recalls
from mpdl_jax.teacher.style_scores import style_scores
from mpdl_jax.terminal import err

T = TypeVar("T")
MOST_LINES = 20_000  # Of the style text that are looked at.
SCORER_LINES = 1200  # Of each kind of negative.
FIRST_ROUND, ROUND = 16, 64  # Messages under one prompt.
SHOWN_LINES, SAID_LINES, EXCHANGES = 6, 3, 3  # In a prompt,
BEST_LINES, BEST_SHARE = 120, 0.25  # drawn from so many of the best.
EXAMPLE_WORDS, EXAMPLE_SENSE = range(12, 21), 0.97
CONVERSATION_CANDIDATES = 2
FACT_LETTERS = 5  # A reply has a fact if it has its first so many.
MOST_RIVAL_MESSAGES = 100


class Lesson:
    def __init__(
        self, config: Config, data: PreparedData, base: BaseModel, journal: Journal, written: Sequence[Text] = ()
    ) -> None:
        self._config, self._data, self._base, self._journal = config, data, base, journal
        self._start("teacher")
        self._lines = marked_lines(data.train.style_text.texts(MOST_LINES))
        self._real = set(copyable(self._lines))
        self._usual_words = median(len(words_of(line)) for line in self._lines)
        self._replies = [text for text in written if text["kind"] == "reply" and "earlier" not in text]

    def texts(self) -> list[Text]:
        teacher, pairs = self._config.teacher, self._transfer_pairs()
        choose = Chooser(partial(self._style, pairs), self._sense).choose if teacher.choose else take_first
        facts = recalls(teacher.messages, self._rng) if self._base.tokenizer.template.between_turns else []
        messages = [fact.opening for fact in facts]
        messages = everyday_messages(self._data, teacher.messages - 2 * len(facts), self._rng) + messages
        starts, began = [0, *range(FIRST_ROUND, len(messages), ROUND)], time.monotonic()
        for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
            talks = [[message] for message in messages[start:end]]
            choose(groups := self._candidates(talks, [""] * len(talks), teacher.candidates))
            self._replies += (text for group in groups for text in group)
            if end >= min(FIRST_ROUND + ROUND, len(messages)):
                require_kept(self._replies, "replies")
            minutes = (time.monotonic() - began) / 60
            err.print(f"The teacher has answered {end:,} of {len(messages):,} messages in {minutes:.0f} minutes.")
        choose(groups := self._conversations(facts))
        return [*self._replies, *(text for group in groups for text in group), *pairs, *self._rival()]

    def prompted(self, messages: Sequence[str], each: int) -> list[list[Answer]]:
        """As the run's rival: under a prompt with the best of its replies, and with no bias."""
        self._start("rival")
        return self._ask(self._voice(), [[message] for message in messages], [""] * len(messages), each)

    @cached_property
    def _bias(self) -> WordBias:
        contacts = (name for corpus in self._data.statistics for name in corpus.contacts or ())
        return WordBias(self._lines, load_tokenizer(self._config.teacher_name), contacts)

    def _start(self, stream: str) -> None:
        self._rng, self._seeds = randomness(self._config.seed, stream), count(self._config.seed * 10**6 % 2**30)

    def _transfer_pairs(self) -> list[Text]:
        """ỹ → y, where the run has no pairs."""
        if len(self._data.train.transfer_s0) or self._config.method.transfer != "paired":
            return []
        lines = self._lines[: self._config.teacher.lines]
        err.print(f"The teacher puts {len(lines):,} real lines into plain words.")
        pairs = [
            _text("transfer", {"s0": spoken(answer), "s1": line}, why := fault_of_paraphrase(answer, line), not why)
            for line, answer in zip(lines, self._journal.ask(list(map(prompts.in_plain_words, lines))), strict=True)
        ]
        require_kept(pairs, "plain versions of real lines")
        return pairs

    def _style(self, pairs: Sequence[Text], texts: Sequence[str]) -> list[float]:
        """D_ỹ's negatives are everyday replies, the real lines in plain words, and the teacher's earlier replies.

        Without the second it would learn the lines' subjects, and without the third it would reward flourishes.
        """
        train = self._data.train
        plain = [pair["s0"] for pair in pairs if pair["kept"]] or train.transfer_s0.texts(SCORER_LINES)
        kinds = filter(None, (train.replies.texts(SCORER_LINES), plain, [text["reply"] for text in self._replies]))
        negatives = [kind[row % len(kind)] for kind in kinds for row in range(SCORER_LINES)]
        styled = self._lines[: min(-(-len(self._lines) // 2), 3 * SCORER_LINES)]
        return style_scores(self._base, styled, list(filter(None, negatives)), texts, self._config.seed)

    def _sense(self, texts: Sequence[Text]) -> list[float]:
        """An answer that is neither yes nor no says nothing against a reply."""
        answers = self._journal.ask([prompts.makes_sense(text["context"], text["reply"]) for text in texts])
        return [1.0 if answer.yes is None else answer.yes for answer in answers]

    def _conversations(self, facts: Sequence[Recall]) -> list[list[Text]]:
        """The fact comes first. In every other conversation, a short exchange stands before the question."""
        kept = {text["context"]: text["reply"] for text in self._replies if text["kept"]}
        fillers = sorted(kept.items(), key=lambda pair: len(" ".join(pair)))
        facts = [fact for fact in facts if fact.opening in kept]
        talks = [
            [fact.opening, kept[fact.opening], *(fillers[number] if number % 2 else ()), fact.question]
            for number, fact in enumerate(facts)
        ]
        groups = self._candidates(talks, [fact.fact for fact in facts], CONVERSATION_CANDIDATES)
        for fact, group in zip(facts, groups, strict=True):
            for text in (text for text in group if fact.fact[:FACT_LETTERS].lower() not in text["reply"].lower()):
                text.setdefault("why", "forgets the fact")
        return groups

    def _rival(self) -> list[Text]:
        """For the report."""
        contexts = list(dict.fromkeys(self._data.validation.contexts.texts(MOST_RIVAL_MESSAGES)))
        answers = self.prompted(contexts, self._config.generation.rerank)
        return [
            _text("rival", {"context": context, "reply": spoken(one), "finished": one.ending == "stop"}, "held out")
            for context, own in zip(contexts, answers, strict=True)
            for one in own
        ]

    def _candidates(self, talks: Sequence[Sequence[str]], hints: Sequence[str], each: int) -> list[list[Text]]:
        def text(talk: Sequence[str], answer: Answer) -> Text:
            turns = ({"earlier": talk[:-1]} if talk[1:] else {}) | {"context": talk[-1], "reply": spoken(answer)}
            return _text("reply", turns, fault_of_reply(answer, talk[-1], self._real, self._usual_words))

        said = [text.get("written") or text["reply"] for text in self._replies]
        bias = () if is_address(self._config.teacher_name) else self._bias.after(said)
        answers = self._ask(self._voice()._replace(bias=bias), talks, hints, each)
        return [[text(talk, one) for one in own] for talk, own in zip(talks, answers, strict=True)]

    def _ask(
        self, voice: prompts.Voice, talks: Sequence[Sequence[str]], hints: Sequence[str], each: int
    ) -> list[list[Answer]]:
        asked = [pair for pair in zip(talks, hints, strict=True) for _ in range(each)]
        answers = iter(self._journal.ask([voice.request(talk, next(self._seeds), hint) for talk, hint in asked]))
        return [list(islice(answers, each)) for _ in talks]

    def _voice(self) -> prompts.Voice:
        """Each round has other examples, or their moods and openings would be in every reply."""
        good = [text for text in self._replies if text["kept"] and len(words_of(text["reply"])) in EXAMPLE_WORDS]
        good.sort(key=lambda text: (text.get("sense", 0) < EXAMPLE_SENSE, -text.get("style", 0)))
        exchanges = self._some(good[: max(int(BEST_SHARE * len(good)), EXCHANGES)], EXCHANGES)
        lines = self._some([line for line in self._lines[:BEST_LINES] if "<" not in line], SHOWN_LINES + SAID_LINES)
        lines.sort(key=lambda line: len(words_of(line)) in EXAMPLE_WORDS and not line.endswith("?"))
        return prompts.Voice(
            lines[:SHOWN_LINES],
            self._config.teacher.persona,
            lines[SHOWN_LINES:],
            [(text["context"], text["reply"]) for text in exchanges],
        )

    def _some(self, items: Sequence[T], most: int) -> list[T]:
        return [items[row] for row in self._rng.permutation(len(items))[:most]]


class Unusable(UserError):
    pass


def require_kept(texts: Sequence[Text], what: str) -> None:
    if not any(text["kept"] for text in texts):
        raise Unusable(
            f"None of the teacher's {what} can be used: {reasons_of(texts)}.\n"
            "Switch its thinking off, give a stronger chat model as --teacher, or add --teacher none."
        )


def reasons_of(texts: Sequence[Text]) -> str:
    return ", ".join(f"{n:,} {why}" for why, n in Counter(text["why"] for text in texts if "why" in text).most_common())


def _text(kind: str, fields: Text, why: str | None, kept: bool = False) -> Text:
    return {"kind": kind, **fields, "kept": kept} | ({"why": why} if why else {})
