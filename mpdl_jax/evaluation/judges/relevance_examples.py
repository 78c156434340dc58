"""What the relevance judge learns from: real replies, and the ways in which a model's replies go wrong."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

from data_pipeline.corpora import locate, obtain
from data_pipeline.errors import UserError
from data_pipeline.storage import read_json
from data_pipeline.text import commonest_words, restore, share_a_word
from mpdl_jax.evaluation.judges.restyling import archaic, casual, shuffled

T = TypeVar("T")
CORPUS = "commonsense_dialogues"
MAX_WORDS = 24  # Of a turn. Longer ones cost more and teach no more.
PLAY_SHARE = 0.1
HELD_OUT_SHARE = 0.1
STOCK_REPLIES = (
    "I don't know.", "That's great!", "I am glad to hear that.", "Thank you.", "Me too.", "I like that.",
    "I'm sorry to hear that.", "You are welcome.", "That sounds like fun.", "I am fine, how are you?", "I love you.",
    "How can I help you today?", "Nice to meet you.", "I am not sure what you mean.", "Yes, I do.", "Good night.",
)  # fmt: skip
MISTAKES = {"random": 9, "same_conversation": 2, "echo": 2, "shuffled": 3, "spliced": 2, "stock": 2}  # How often.


class Example(NamedTuple):
    context: str
    reply: str
    kind: str  # "real", or one of MISTAKES.


class Exchange(NamedTuple):
    context: str
    reply: str
    distant: Sequence[str] = ()  # Turns of the same conversation that do not answer this context.


class JudgeText(NamedTuple):
    conversations: list[list[str]]
    play_lines: list[tuple[str, ...]]  # In the plays' order, each in modern English and as written.


def read_corpora(data_dir: Path) -> JudgeText:
    conversations = []
    for path in obtain(CORPUS, [data_dir / CORPUS / name for name in ("valid.json", "test.json")]):
        try:
            conversations += [[restore(turn) for turn in each["turns"]] for each in read_json(path).values()]
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not Commonsense-Dialogues. Remove its folder to have it downloaded.") from error
    read_lines = locate(["shakespeare"], "transfer", data_dir).read_validation  # No model is trained on these.
    assert read_lines
    return JudgeText(conversations, list(read_lines().records))


def examples(corpora: JudgeText, count: int, held_out: bool = False) -> list[Example]:
    """Half are real. Each context comes with its real reply and with a wrong one, both in one style."""
    rng = Random(0)

    def part(items: list[T]) -> list[T]:
        split = int(len(items) * HELD_OUT_SHARE)
        return items[:split] if held_out else items[split:]

    conversations, lines = part(corpora.conversations), part(corpora.play_lines)
    common = commonest_words(line[0] for line in lines)
    talk = [
        Exchange(context, reply, turns[n + 4 :] + turns[: max(n - 1, 0)])
        for turns in conversations
        for n, (context, reply) in enumerate(pairwise(turns))
    ]
    # The lines have no speakers, but a line mostly answers the one before it if that asks something or shares a word.
    plays = [
        Exchange(before[0], line[1])
        for before, line in pairwise(lines)
        if "?" in before[0] or share_a_word(before[0], line[0], common)
    ]
    found = []
    for exchanges, share, styles in ((talk, 1 - PLAY_SHARE, (5, 4, 1)), (plays, PLAY_SHARE, (1, 0, 0))):
        usable = [each for each in exchanges if all(2 <= len(text.split()) <= MAX_WORDS for text in each[:2])]
        for exchange in rng.sample(usable, min(round(count * share / 2), len(usable))):
            kind, wrong = _mistake(exchange, rng.choice(usable).reply, rng)
            (restyle,) = rng.choices((lambda text, _: text, archaic, casual), styles)
            real, wrong = restyle(exchange.reply, rng), restyle(wrong, rng)
            found += [
                Example(exchange.context, real, "real"),
                Example(exchange.context, shuffled(wrong, rng) if kind == "shuffled" else wrong, kind),
            ]
    return found


def _mistake(exchange: Exchange, other: str, rng: Random) -> tuple[str, str]:
    """`other` answers another context. A text that is to be shuffled comes back whole, to be restyled first."""
    (kind,) = rng.choices(list(MISTAKES), list(MISTAKES.values()))
    words, others = exchange.reply.split(), other.split()
    if kind == "same_conversation" and exchange.distant:
        return kind, rng.choice(exchange.distant)
    if kind == "echo":
        return kind, exchange.context
    if kind == "shuffled" and len(words) > 3:
        return kind, exchange.reply
    if kind == "spliced" and min(len(words), len(others)) > 5:
        start = rng.choice((words, exchange.context.split()))
        return kind, " ".join(start[: len(words) // 2] + others[len(others) // 2 :])
    if kind == "stock":
        return kind, rng.choice(STOCK_REPLIES)
    return "random", other
