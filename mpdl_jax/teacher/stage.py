"""The stage before training: it finds the teacher, says what will happen, and leaves teacher.jsonl in the run."""

import gc
import hashlib
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.prepare import prepare
from data_pipeline.storage import set_aside, write_text
from data_pipeline.tokenizer import Tokenizer
from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.opening import open_chat_model
from mpdl_jax.inference.prompting.requests import ChatModel
from mpdl_jax.models.pretrained import load_base_model
from mpdl_jax.runs.folder import TEACHER, TEACHER_ANSWERS, RunFolder, data_folder
from mpdl_jax.runs.lock import LOCK, check_folder, in_turn, writing_in
from mpdl_jax.runtime.process import release_freed_memory, use_compilation_cache
from mpdl_jax.settings.config import Config, is_address
from mpdl_jax.teacher.faults import spoken
from mpdl_jax.teacher.lesson import Lesson, Text, Unusable, reasons_of
from mpdl_jax.terminal import err, printable

STAMP = "teacher.stamp"  # Of the settings and corpora that teacher.jsonl was written for.


def teach(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    """The processes of a cluster take turns, so all but the first find the work done."""
    use_compilation_cache()
    data = prepare(config.data, tokenizer, data_folder(config), config.seed)
    described = [config.teacher.model_dump(), config.model.base, config.seed, data.checksums]
    stamp = hashlib.sha256(json.dumps(described).encode()).hexdigest()
    model = find_teacher(config)
    check_folder(folder)
    with writing_in(folder, "--out"):
        (folder / TEACHER_ANSWERS).touch()
    with closing(model), in_turn(folder / f"{LOCK}-teacher"):
        if not ((folder / TEACHER).is_file() and (folder / STAMP).is_file() and (folder / STAMP).read_text() == stamp):
            _announce(config)
            base = load_base_model(config.model.base, tokenizer=tokenizer)
            try:
                texts = Lesson(config, data, base, _journal(config, model, folder)).texts()
            except Unusable as error:  # Once the teacher is mended, it must be asked again.
                kept = set_aside([folder / TEACHER_ANSWERS], folder, "teacher")
                (folder / TEACHER_ANSWERS).touch()
                raise UserError(f"{error} Its answers are in {kept}.") from None
            if chats := [corpus.contacts for corpus in data.statistics if corpus.contacts is not None]:
                texts[0]["chat_with"] = sorted({name for names in chats for name in names})
            _store(texts, folder)
            write_text(folder / STAMP, stamp)
    gc.collect()
    release_freed_memory()


def prompted_replies(run: RunFolder, messages: Sequence[str]) -> list[str]:
    """From the run's teacher, as it answers for the report. Its answers are saved in the run."""
    config, folder = run.config, run.style_path
    data = prepare(config.data, run.tokenizer, data_folder(config), config.seed)
    with closing(find_teacher(config)) as model, in_turn(folder / f"{LOCK}-teacher"):
        _announce(config)
        lesson = Lesson(config, data, run.base(), _journal(config, model, folder), run.taught())
        return [spoken(answer) for (answer,) in lesson.prompted(messages, 1)]


def _journal(config: Config, model: ChatModel, folder: Path) -> Journal:
    return Journal(folder / TEACHER_ANSWERS, model, f"{config.teacher_name} {config.teacher.model}")


def find_teacher(config: Config) -> ChatModel:
    bits = config.model.weight_bits if config.teacher_name == config.model.base else 16
    return open_chat_model("teacher", config.teacher_name, config.teacher.model, config.machine, bits)


def _announce(config: Config) -> None:
    name = config.teacher_name
    if is_address(name):
        sent = "lines of the style text and messages from the dialogue" + " and the persona" * bool(
            config.teacher.persona
        )
        err.print(printable(f"This run sends {sent} to its teacher at {name}."), style="yellow")
    else:
        err.print(printable(f"The teacher is {name}. It runs in this process, so no text leaves this machine."))


def _store(texts: list[Text], folder: Path) -> None:
    if (folder / TEACHER).exists():  # The user may have edited it.
        kept = set_aside([folder / TEACHER], folder, "teacher")
        err.print(printable(f"The {TEACHER} of other settings is kept in {kept}."))
    write_text(folder / TEACHER, "".join(json.dumps(text, ensure_ascii=False) + "\n" for text in texts))
    for kind, what in (("reply", "replies"), ("transfer", "plain versions of real lines")):
        if own := [text for text in texts if text["kind"] == kind]:
            left_out = reasons_of(own) and f" Left out: {reasons_of(own)}."
            err.print(f"Of the teacher's {what}, {sum(text['kept'] for text in own):,} are kept.{left_out}")
    err.print(printable(f"All that it wrote is in {folder / TEACHER}."))
