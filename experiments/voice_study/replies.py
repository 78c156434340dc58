"""A run's replies and its teacher's, with all that can be measured without labels."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

import mpdl_jax
from data_pipeline.errors import UserError
from data_pipeline.text import runs_of
from experiments.check_styles import MOST_LINES, classifier, labelled
from experiments.voice_study.table import OURS, TEACHER, Reply, TableFile, read_table, write_table
from mpdl_jax.cli.options import Run, Step
from mpdl_jax.entry_point import start_devices
from mpdl_jax.inference.model import Model
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.runtime.process import release_freed_memory
from mpdl_jax.teacher.prompts import REPLY_TOKENS
from mpdl_jax.teacher.stage import prompted_replies

MESSAGES = Path(__file__).with_name("messages.tsv")  # A chat has three messages, and the word to remember.
COPIED_WORDS = 8


def reply(
    table: TableFile,
    run: Run,
    text: Annotated[str, Option(help="Whose voice it has, as the labeller is told.")],
    system: Annotated[str, Option(help="The run's name in the table.")] = OURS,
    rival: Annotated[bool, Option(help="Add the prompted teacher's replies, and test the run's memory.")] = True,
    style: Annotated[str, Option(help="One of the run's styles. s0 is the everyday one.")] = "s1",
    step: Step = None,
) -> None:
    """Add a run's replies to the table. They are not reranked, and have the teacher's limit of tokens."""
    start_devices()
    folder, earlier = RunFolder.open(run).styled(style)[0], read_table(table) if table.exists() else []
    if taken := {system, *[TEACHER] * rival} & {row.system for row in earlier if row.text == text}:
        raise UserError(f"{table} has replies of {min(taken)} for {text}. Give another --system, with --no-rival.")
    if rival and not folder.config.has_teacher:
        raise UserError(f"{run} had no teacher. Add --no-rival.")
    if system == TEACHER:
        raise UserError(f"{TEACHER} is the rival's name. Give another --system.")
    likeness = _likeness(folder)
    table.parent.mkdir(parents=True, exist_ok=True)
    rows = [line.split("\t") for line in MESSAGES.read_text(encoding="utf-8").splitlines()]
    messages, chats = [row[0] for row in rows if len(row) == 1], [row for row in rows if len(row) > 1]

    model = mpdl_jax.load(run, step=step)
    replies = {system: model.reply(messages, style, rerank=1, max_tokens=REPLY_TOKENS)}
    new = [Reply(text, system, *chat[:2], remembers=chat[2]) for chat in _chatted(model, chats, style)] if rival else []
    del model  # The teacher needs its memory.
    gc.collect()
    release_freed_memory()
    replies |= {TEACHER: prompted_replies(folder, messages)} if rival else {}
    for name, own in replies.items():
        new += (Reply(text, name, *row) for row in zip(messages, own, *likeness(own), strict=True))
    write_table(table, [*earlier, *new])


def _chatted(model: Model, chats: Sequence[Sequence[str]], style: str) -> list[tuple[str, str, str]]:
    """The earlier turns, the last reply, and whether that has the fact."""
    talks: list[list[str]] = [[] for _ in chats]
    for turn in zip(*(chat[:-1] for chat in chats), strict=True):
        talks = [[*talk, message] for talk, message in zip(talks, turn, strict=True)]
        replies = model.reply(talks, style, rerank=1, max_tokens=REPLY_TOKENS)
        talks = [[*talk, answer] for talk, answer in zip(talks, replies, strict=True)]
    return [
        (" / ".join(talk[:-1]), talk[-1], str(int(chat[-1].lower() in talk[-1].lower())))
        for talk, chat in zip(talks, chats, strict=True)
    ]


def _likeness(folder: RunFolder) -> Callable[[Sequence[str]], tuple[list[str], list[str]]]:
    """Gives each reply's nearness and whether it copies. The classifier tells held-out speech from everyday replies."""
    data = folder.data()
    if not (speech := data.validation.style_text.texts(MOST_LINES)):
        raise UserError(f"{folder.path} holds out none of its style text. Train with data.validation_size above 0.")
    judge = classifier().fit(*labelled([data.train.replies.texts(MOST_LINES), speech]))
    copyable = set(runs_of(labelled([data.train.style_text.texts()])[0], COPIED_WORDS))

    def likeness(replies: Sequence[str]) -> tuple[list[str], list[str]]:
        texts, _ = labelled([replies])
        return (
            [f"{probability:.3f}" for probability in judge.predict_proba(texts)[:, 1]],
            [str(int(not copyable.isdisjoint(runs_of([text], COPIED_WORDS)))) for text in texts],
        )

    return likeness
