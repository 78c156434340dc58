"""Runs that start from a teacher's texts, or from dialogue that has the style."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import mpdl_jax
from data_pipeline.prepare import prepare
from experiments.voice_study.replies import reply
from experiments.voice_study.table import read_table, sheet
from mpdl_jax.inference.prompting.requests import Answer
from mpdl_jax.method.batch import draw_batch
from mpdl_jax.runs.folder import TEACHER, TEACHER_ANSWERS, RunFolder, data_folder
from mpdl_jax.settings.loading import with_overrides
from mpdl_jax.teacher.lesson import Lesson
from mpdl_jax.teacher.prompts import REPLY_TOKENS
from mpdl_jax.terminal import printable
from tests.data.saved import json_lines
from tests.teacher.mock import NONSENSE, completion, mock_teacher, teacher
from tests.toy import HANG_SECONDS, ROOT, SHORT, STYLED, config_file, transfer_rows, write_rows

KEY, PERSONA = "sk-not-a-real-key", "You are Tom."


@pytest.fixture(scope="module")
def server():
    with mock_teacher() as running:
        yield running


@pytest.fixture(scope="module")
def config(chat, server, tmp_path_factory):
    text = write_rows(tmp_path_factory.mktemp("text") / "mine.txt", [row[1:] for row in transfer_rows()])
    own = {"data.transfer": None, "data.style_text": text, "data.max_tokens": 48, "training.styled_batch_factor": 2}
    asked = {"name": server.url, "model": "/models/mock", "messages": 30, "candidates": 3, "persona": PERSONA}
    return with_overrides(chat, SHORT | own | {f"teacher.{key}": value for key, value in asked.items()})


@pytest.fixture(scope="module")
def run(config, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPDL_TEACHER_KEY", KEY)
        return mpdl_jax.train(config, out=tmp_path_factory.mktemp("taught") / "run")


def texts_of(run, kind, kept=True):
    rows = map(json.loads, (run / TEACHER).read_text().splitlines())
    return [row for row in rows if row["kind"] == kind and row["kept"] == kept]


def losses(run):
    return [row["loss"] for row in RunFolder.open(run).log("metrics.jsonl")]


def test_the_run_trains_on_what_was_kept_and_the_key_is_stored_nowhere(run, server):
    kept, dropped, opened = texts_of(run, "reply"), texts_of(run, "reply", False), RunFolder.open(run)
    assert kept and all(row["why"] for row in dropped) and not any(NONSENSE in row["reply"] for row in kept)

    def styled_share(rows):
        words = [word for row in rows for word in row["reply"].split()]
        return sum(word in STYLED.values() for word in words) / len(words)

    assert styled_share(kept) > styled_share([row for row in dropped if row["why"] == "too little style"])
    data = opened.data()
    assert set(zip(data.train.transfer_s0.texts(), data.train.transfer_s1.texts(), strict=True)) <= set(transfer_rows())
    assert not len(data.whole.transfer_s0)  # The judges learn from real text alone.
    batch, weights = draw_batch(opened.config, data.train, opened.tokenizer, 1), {r["reply"]: r["weight"] for r in kept}
    assert [weights[text] for text in opened.tokenizer.decode(batch.s_styled)] == batch.styled_weights.tolist()
    assert len(batch.s_styled) == 2 * len(batch.x)
    held_out = {*data.validation.contexts.texts()}
    assert {row["context"] for row in texts_of(run, "rival", False)} == held_out
    assert not held_out & {row["context"] for row in kept + dropped}
    assert f"Bearer {KEY}" in server.keys and any(PERSONA in one["messages"][0]["content"] for one in server.answered)
    assert not any(KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_run_that_is_killed_while_the_teacher_writes_ends_as_an_unbroken_one(run, config, server, tmp_path, mpdl):
    command = ["train", config_file(tmp_path, config), "--out", tmp_path / "run", "--no-eval"]
    server.answered.clear()
    with subprocess.Popen([sys.executable, "-m", "mpdl_jax", *command], cwd=ROOT, stderr=subprocess.PIPE) as process:
        server.answer = lambda asked: process.kill() if len(server.answered) >= 70 else teacher(asked)
        said = process.communicate(timeout=HANG_SECONDS)[1].decode()
    server.answer = teacher
    assert process.returncode == -signal.SIGKILL and f"to its teacher at {server.url}" in said
    with (tmp_path / "run" / TEACHER_ANSWERS).open("a") as answers:
        answers.write('{"half a line')
    mpdl(*command)
    assert (tmp_path / "run" / TEACHER).read_bytes() == (run / TEACHER).read_bytes()
    assert losses(tmp_path / "run") == losses(run)
    asked = [json.dumps(one) for one in server.answered]
    assert len(asked) - len(set(asked)) <= 4  # Those that were on their way.


def test_the_teachers_file_can_be_edited_and_trained_on(run, config, server, tmp_path):
    untaught = with_overrides(config, {"teacher.name": "none", "teacher.model": None})
    server.answered.clear()
    assert losses(mpdl_jax.train(untaught, styled_dialogue=run / TEACHER, out=tmp_path / "same")) == losses(run)
    assert not server.answered

    copy = shutil.copytree(run, tmp_path / "copy")
    pairs = texts_of(run, "transfer")
    added = {"context": "where cat", "earlier": ["what dog", "thy moon"], "reply": "thy sun"}
    (copy / TEACHER).write_text(
        (run / TEACHER).read_text().replace('"kept": true', '"kept": false') + json_lines([added, *pairs])
    )
    with pytest.raises(mpdl_jax.UserError, match="--styled-dialogue"):
        mpdl_jax.train(copy, steps=5)
    edited = RunFolder.open(mpdl_jax.train(untaught, styled_dialogue=copy / TEACHER, out=tmp_path / "edited", steps=0))
    contexts, replies = (side.every() for side in edited.data().train.styled_pairs)
    assert edited.tokenizer.decode(replies) == ["thy sun"]
    assert (
        contexts[0].tolist()
        == edited.tokenizer.join_turns(edited.tokenizer.encode([*added["earlier"], "where cat"])).tolist()
    )


def test_of_other_styled_dialogue_only_the_assistants_turns_are_the_style(chat, tmp_path):
    turns = ["where cat", "thy sun", "what dog", "thy moon"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    (path := tmp_path / "talk.jsonl").write_text(json_lines([{"messages": messages}]))
    options = {"styled_dialogue": path, "base_model": chat.model.base, "dialogue": chat.data.dialogue}
    opened = RunFolder.open(mpdl_jax.train(**options, steps=0, out=tmp_path / "run"))
    train = opened.data().train
    assert opened.tokenizer.decode(train.styled_pairs[1].every()) == train.style_text.texts() == turns[1::2]
    assert opened.config.method.transfer == "unpaired" and not opened.config.has_teacher


def test_the_report_sets_it_against_the_teacher_and_the_card_names_that(run, server, tmp_path):
    server.answered.clear()
    rival = mpdl_jax.evaluate(copy := shutil.copytree(run, tmp_path / "run"))["rival"]
    assert rival["teacher"] == "mock at an address" and rival["contexts"] == len(texts_of(run, "rival", False))
    mpdl_jax.export(copy, tmp_path / "peft", style="s1", format="peft")
    page, card = (copy / "report.html").read_text(), (tmp_path / "peft/README.md").read_text()
    assert "better than its teacher" in page and "`mock at an address`" in card and "Licence of the teacher" in card
    assert not server.answered and not any(private in page + card for private in ("127.0.0.1", "/models"))


def test_a_teacher_that_gives_nothing_is_an_error_and_is_asked_again(config, tmp_path):
    with mock_teacher(lambda _: completion("")) as silent:
        with pytest.raises(mpdl_jax.UserError, match=r"\d+ empty"):
            mpdl_jax.train(config, teacher=silent.url, out=tmp_path / "run")
        silent.answer = teacher
        assert texts_of(mpdl_jax.train(config, teacher=silent.url, out=tmp_path / "run", steps=0), "reply")
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(mpdl_jax.UserError, match="no chat model"):
        mpdl_jax.train(config, {"teacher.model": None}, teacher=config.evaluation.gpt2, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("gigabytes", "options", "base", "teaches"),
    [
        (20, {}, "SmolLM3-3B", True),
        (5, {}, "1.7B-Instruct", True),
        (3, {}, "360M-Instruct", True),
        (20, {"steps": 0}, "SmolLM3-3B", False),
        (20, {"teacher": "none"}, "360M-Instruct", False),
    ],
)
def test_the_recipe_takes_the_largest_base_that_fits(gigabytes, options, base, teaches, monkeypatch):
    monkeypatch.setattr("mpdl_jax.runs.placement.usable_bytes", lambda *_: gigabytes * 1e9)
    for preset, text in (("character", ["a b", "c d"]), ("shakespeare_chat", None)):
        config = mpdl_jax.load_config(preset, style_text=text, persona=PERSONA, **options)
        assert config.model.base.endswith(base) and config.has_teacher == teaches
        assert config.model.system_prompt.endswith(f"\n{PERSONA}")


def test_the_papers_path_asks_no_teacher(toy):
    configs = [mpdl_jax.load_config(name) for name in ("sample", "tcfc_formal", "shakespeare", "shakespeare_cpu")]
    configs.append(mpdl_jax.load_config("character", style_text=["a b", "c d"], base_model=toy.model.base))
    assert not any(config.has_teacher for config in configs)


def test_the_voice_study_asks_the_teacher_once_for_each_message_and_hides_who_replied(
    run, server, tmp_path, monkeypatch
):
    (messages := tmp_path / "messages.tsv").write_text(
        "where red cat\n=what dog\nwhere cat\twhat dog\twhat sun\tzebra\n"
    )
    monkeypatch.setattr("experiments.voice_study.replies.MESSAGES", messages)
    monkeypatch.setattr("experiments.voice_study.replies.start_devices", lambda: None)
    server.answered.clear()
    reply(table := tmp_path / "voices.tsv", copy := shutil.copytree(run, tmp_path / "run"), text="toy")
    assert len(server.answered) == 2
    chat, *rows = read_table(table)
    assert chat.remembers == "0" and chat.message.startswith("where cat / ") and chat.message.endswith(" / what sun")
    assert [row.system for row in rows] == ["ours", "ours", "teacher", "teacher"]
    ours = mpdl_jax.load(run).reply(["where red cat", "=what dog"], rerank=1, max_tokens=REPLY_TOKENS)
    assert [row.reply for row in rows[:2]] == list(map(printable, ours))
    with pytest.raises(mpdl_jax.UserError, match="another --system"):
        reply(table, copy, text="toy")
    sheet(table, blind := tmp_path / "sheet.csv")
    assert "teacher" not in blind.read_text() and '"\'=what dog"' in blind.read_text()


def test_a_teacher_in_this_process_has_the_bias_for_its_candidates_but_not_as_the_rival(run, config):
    class Recorder(list):
        def ask(self, requests):
            self.extend(requests)
            return list(map(answer, requests))

    def answer(request):
        messages = [{"content": text} for text in (request.system, *request.turns)]
        return Answer(teacher({"messages": messages, "seed": request.seed})[1]["choices"][0]["message"]["content"])

    local, opened = with_overrides(config, {"teacher.name": "base", "teacher.model": None}), RunFolder.open(run)
    data = prepare(local.data, opened.tokenizer, data_folder(local), local.seed)
    texts = Lesson(local, data, opened.base(), asked := Recorder()).texts()
    kinds = [text["kind"] for text in texts]
    sampled = [bool(request.bias) for request in asked if request.temperature]
    assert sampled == [True] * kinds.count("reply") + [False] * kinds.count("rival") and len(set(sampled)) == 2
