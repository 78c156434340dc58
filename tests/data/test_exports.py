"""What programs export, documents, folders and research corpora. All the text is model-written."""

import io
import json
import re
import zipfile
from pathlib import Path

import pytest
import yaml

import mpdl_jax
from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.readers import exports, read_files
from tests.data.saved import json_lines

A, B, C = "Is the gate shut?", "I shut it at noon.", "Then let the geese out."
PAIRS = [(A, B), (B, C)]


def packed(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return stream.getvalue()


def node(name, parent, role, *parts, **more):
    message = {"author": {"role": role}, "content": {"parts": list(parts)}, **more}
    return name, {"id": name, "parent": parent, "children": [], "message": message}


def slack(user, text, **more):
    return {"type": "message", "ts": "1.0", "user": user, "text": text, **more}


def meta(name, text, time):
    return {"sender_name": name, "timestamp_ms": time, "content": text}


CHATGPT = [
    {"current_node": "e"}
    | {
        "mapping": dict(
            [
                node("a", None, "user", {"content_type": "image_asset_pointer"}, A),
                node("old", "a", "assistant", "A reply that was made again."),
                node("b", "a", "assistant", "look up the gate", recipient="browser"),
                node("c", "b", "tool", "The gate is a gate."),
                node("d", "c", "assistant", f"{B}【3†source】"),
                node("e", "d", "user", C),
            ]
        )
    }
]
SLACK = [slack("U1", f"<@U2> {A}"), slack("U2", "", subtype="channel_join"), slack("U2", B), slack("U1", C)]
TURNS = [{"role": "user", "content": A}, {"role": "assistant", "content": B}, {"role": "user", "content": C}]
DIALOGUES = {
    "chatgpt.json": json.dumps(CHATGPT),
    "chatgpt.zip": packed({"conversations.json": json.dumps(CHATGPT), "chat.html": "<html>", "user.json": "{}"}),
    "slack.json": json.dumps(SLACK),
    "instagram.json": json.dumps(
        {"messages": [meta("a", C, 5), meta("b", "Liked a message", 4), meta("b", B, 3), meta("a", A, 1)]}
    ),
    "preferred.jsonl": json_lines([{"messages": TURNS[:2], "chosen": TURNS[2], "rejected": {"content": "Go away."}}]),
    "thoughts.jsonl": json_lines(
        [{"messages": [TURNS[0], TURNS[1] | {"content": f"<think>\nHm.</think>{B}"}, TURNS[2]]}]
    ),
    "llama3.jsonl": json_lines(
        [
            {
                "text": "<|begin_of_text|>"
                + "".join(
                    "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>".format(**turn) for turn in TURNS
                )
            }
        ]
    ),
    "gemma.txt": "".join("<start_of_turn>{role}\n{content}<end_of_turn>\n".format(**turn) for turn in TURNS),
    "separated.tsv": f"{A} _EOS_ {B}\t{C}\n",
    "spanish.txt": f"1/2/24, 9:00 - Ana: {A}\n1/2/24, 9:01 - Bo: Se eliminó este mensaje.\n"
    f"1/2/24, 9:01 - Bo: {B} <Se editó este mensaje.>\n1/2/24, 9:02 - Ana: {C}\n",
    "imessage.txt": f"May 1, 2024  9:00:10 AM\nMe\n{A}\nTapbacks:\nLoved by Bo\n\nMay 1, 2024  9:01:10 AM (Read)\nBo\n"
    f"~/Library/Messages/Attachments/a.png\n{B}\n\nMay 1, 2024  9:02:10 AM\nMe\n{C}\n",
    "line.txt": f"[LINE] Boとのトーク履歴\n\n2024/05/14(火)\n09:00\tAna\t{A}\n09:01\tBo\t[スタンプ]\n09:01\tBo\t{B}\n\n"
    f"2024/05/15(水)\n09:02\t\tBo left.\n09:03\tAna\t{C}\n",
    "kakao.txt": f"[Ana] [오후 1:00] {A}\n[Bo] [오후 1:01] {B}\n[Ana] [오후 1:02] {C}\n",
    "qq.txt": f"2024-05-14 9:00:00 Ana\n{A}\n\n2024-05-14 9:01:00 Bo\n{B}\n\n2024-05-14 9:02:00 Ana\n{C}\n",
    "memotrace.csv": f"Type,IsSender,StrContent\n1,1,{A}\n3,0,<msg/>\n1,0,{B}\n1,1,{C}\n",
    "cast.txt": f"DRAMATIS PERSONAE\n\nANA. A farmer.\n\nBO. Her son.\n\nACT I\n\nANA. {A} [She sits].\n\n"
    f"BO. {B[:9]}\n      12\n{B[10:]}\n\nANA. {C}\n",
}


@pytest.mark.parametrize("name", DIALOGUES)
def test_only_what_people_said_is_read(read, name):
    assert read(name, DIALOGUES[name], "dialogue").records == PAIRS


def test_what_is_not_read_is_counted(read):
    assert read("a.json", DIALOGUES["chatgpt.json"], "dialogue").left_out == {
        "attachment": 1,
        "message of another branch": 1,
        "system or tool message": 2,
        "citation": 1,
    }
    assert read("a.jsonl", DIALOGUES["preferred.jsonl"], "dialogue").left_out == {"text under 'content'": 1}
    assert read("a.csv", f"context,reply,note\n{A},{B},{C}\n", "dialogue").left_out["text under 'note'"] == 1


def test_text_about_a_separator_or_a_tag_stays_whole(read):
    pairs = [("What is the [SEP] token?", "It ends at </think> and so on."), *PAIRS * 6]
    assert read("a.tsv", "".join(f"{first}\t{second}\n" for first, second in pairs)).records == pairs


def test_the_manuals_export_is_read_by_its_description_alone(read, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    ((name, fields),) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]).items()
    posts = [("Ana", A, "post"), ("Bo", "Bo joined us.", "join"), ("Bo", B, "post"), ("Ana", C, "post")]
    content = json.dumps({"room": {"events": [{"by": {"nick": a}, "said": b, "event": c} for a, b, c in posts]}})
    with pytest.raises(UserError):
        read("a.json", content, "dialogue")
    known = [*exports.known_exports(), exports.Export(name=name, **fields)]
    monkeypatch.setattr(exports, "known_exports", lambda: known)
    for cached in ("_with_keys", "_with_messages"):
        monkeypatch.setattr(exports, cached, getattr(exports, cached).__wrapped__)
    assert read("a.json", content, "dialogue").records == PAIRS


def test_a_slack_export_names_its_speakers(read):
    users = json.dumps([{"id": "U1", "name": "ana"}, {"id": "U2", "real_name": "Bo"}])
    content = packed({"users.json": users, "channels.json": "[]", "yard/2024-05-14.json": json.dumps(SLACK)})
    assert read("a.zip", content, "dialogue").speakers == {"ana": 2, "Bo": 1}


def test_two_folders_pair_up_file_by_file(tmp_path):
    for folder, texts in (("plain", (A, B)), ("styled", (B, C))):
        (tmp_path / folder).mkdir()
        for number, text in zip((2, 10), texts, strict=True):
            (tmp_path / folder / f"act{number}.{folder}.txt").write_text(text)
    folders = [str(tmp_path / "plain"), str(tmp_path / "styled")]
    assert read_files(folders, "transfer").records == PAIRS
    with pytest.raises(UserError, match="--layout aligned"):
        read_files(folders, "dialogue")
    assert mpdl_jax.read(folders, "dialogue", layout="aligned") == PAIRS
    (tmp_path / "plain/act2.plain.txt").rename(tmp_path / "plain/act10.styled.txt")
    with pytest.raises(UserError, match="a partner of the same name"):
        read_files(folders, "transfer")


def test_an_archive_stays_within_its_limits_and_its_folder(read, tmp_path, monkeypatch):
    assert read("a.zip", packed({"../../out.txt": A, "a.jpg": ""}), "text").left_out == {"file that is no corpus": 1}
    with pytest.raises(UserError, match=r"a\.zip/in/bad\.json, line 1: not valid JSON"):
        read("a.zip", packed({"in/bad.json": "{"}), "text")
    monkeypatch.setattr(limits, "RATIO_FREE_BYTES", 2**20)
    for name, member in (("a.zip", "a.txt"), ("a.docx", "word/document.xml")):
        with pytest.raises(UserError, match="unpacks to more than"):
            read(name, packed({member: " " * 2**23}), "text")


def test_a_document_gives_its_prose_and_counts_the_rest(read):
    page = (
        f'<html><body><p><a href="#1">Chapter 1</a></p><h2>The gate</h2><p>{A}<a href="#n1">[1]</a> <i>{B}</i></p>'
        f"<table><tr><th>a</th></tr><tr><td>b</td></tr></table><p>{C[:8]}\n{C[9:]}</p></body></html>"
    )
    corpus = read("a.html", page, "text", layout="prose")
    assert corpus.records == [(A,), (B,), (C,)]
    assert corpus.left_out == {"link": 1, "heading": 1, "mark of a footnote": 1, "table": 1}


TEXTS = {
    "— Поздно, — сказал он. — Закрой ворота.\n\nГуси спали.\n\n— Сейчас.": ["Поздно.", "Закрой ворота.", "Сейчас."],
    "—Es tarde —dijo Ana—. Cierra la puerta.\n\nLlovía.\n\n—Ya voy.": ["Es tarde.", "Cierra la puerta.", "Ya voy."],
    "— Il est tard, dit-elle.\n\nIl pleuvait.\n\n— Est-il loin ?": ["Il est tard.", "Est-il loin?"],
    "„Ich weiß“, sagte Ana, „dass es regnet.“\n\nEs war spät.\n\n„Gut.“": ["Ich weiß, dass es regnet.", "Gut."],
    "天黑了。阿禾说：“门关了吗？”\n“关了，”船夫说，“放心吧。”\n“好”": ["门关了吗？", "关了，放心吧。", "好。"],
    "“‘Go,’ says he, ‘and shut it.’ ‘No,’ says I.”\n\n“So,” said Bo.\n\n“Yes,” said Ana.": [
        "‘Go, and shut it.’",
        "‘No.’",
        "So.",
        "Yes.",
    ],
    "1:1 So it was, 1:2 And so it is.\n\n1:3 Yea.\n\n1:4 Verily, 7 geese.\n\n1:5 Amen.": [
        "So it was, And so it is.",
        "Yea.",
        "Verily, 7 geese.",
        "Amen.",
    ],
    "「鬼滅の刃」を見た\n「呪術廻戦」も見た": ["「鬼滅の刃」を見た", "「呪術廻戦」も見た"],
    "1 cat is few\n2 cats are more\n3 cats are many\n4 cats are all": [
        f"{n} {text}" for n, text in enumerate(["cat is few", "cats are more", "cats are many", "cats are all"], 1)
    ],
    "门 关 了 吗 ？\n我 中午 关 的 。": ["门关了吗？", "我中午关的。"],
    "好的 明天见\n门关了吗 我来看看": ["好的 明天见", "门关了吗 我来看看"],
    "2 eggs and no more.\n10 geese got out.\n3 came back.\n7 did not.": [
        "2 eggs and no more.",
        "10 geese got out.",
        "3 came back.",
        "7 did not.",
    ],
}


@pytest.mark.parametrize("content", TEXTS, ids=range(len(TEXTS)))
def test_text_as_it_is_printed(read, content):
    assert [text for (text,) in read("a.txt", content, "text").records] == TEXTS[content]


NOVEL = """Chapter 1

Ana Thrale came down to the yard, and she found Mr. Oakes by the pump.

"Is the gate shut, Mr. Oakes?" said Ana.

"I shut it at noon," said Oakes.

"Then let the geese out."

"They are out already."

Mrs. Thrale came to the door. "Supper is cold."

"We are coming," he said.

Chapter 2

"Who left the lamp burning?"
"""


def test_a_novels_speaker_is_found_by_tags_turns_and_pronouns(tmp_path):
    (path := tmp_path / "novel.txt").write_text(NOVEL)
    lines = mpdl_jax.read(path, "text", speaker="Ana Thrale")
    assert lines == [("Is the gate shut, Mr. Oakes?",), (C,)]
    assert lines.corpus.left_out["sentence whose speaker is unsure"]
    replies = [("Is the gate shut, Mr. Oakes?", B), (C, "They are out already."), ("Supper is cold.", "We are coming.")]
    assert mpdl_jax.read(path, "dialogue", speaker="mr oakes") == replies
    assert not lines.corpus.chats
    with pytest.raises(UserError, match="Choose one of: Oakes"):
        mpdl_jax.read(path, "text", speaker="Tom")


REFUSED = [
    ("a.tsv", "".join(f"0 {n % 2} {A}\t{B}\n" for n in range(5)), "transfer"),
    ("a.tsv", f"<b>{A}</b>\t{B}\n", "dialogue"),
    ("a.tsv", f"Frage\tAntwort\n{A}\t{B}\n{B}\t{C}\n", "dialogue"),
    ("a.tsv", f"Ana\t{A}\nBo\t{B}\nAna\t{C}\nBo\t{A}\n", "dialogue"),
    ("a.csv", f"context,reply\n\"['{A}']\",\"['{B}']\"\n", "dialogue"),
    ("a.txt", NOVEL.replace("\n\n", "\n"), "dialogue"),
    ("a.html", f"<html><body><p>{A}</p><p>{B}</p></body></html>", "dialogue"),
    ("a.txt", "".join(f"09:0{n} Ana {A}\n" for n in range(4)), "text"),
    ("a.txt", "".join(f"{name}: {A}\n{B}\n{C}\n" for name in ("Ana", "Bo") * 2), "text"),
    ("a.tsv", f"{A}\t{B}\t{C}\n", "dialogue"),
    ("a.jsonl", json_lines([{"x": A, "y": B}]), "dialogue"),
]
OPTION = re.compile(r"--(?:no-)?header|--(?:layout|markup) \w+|--columns [\w=,]+\w")


@pytest.mark.parametrize(("name", "content", "kind"), REFUSED)
def test_every_option_that_a_refusal_advises_works(name, content, kind, tmp_path):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(UserError) as refusal:
        mpdl_jax.read(path, kind)
    names = ("x", "y") if name.endswith("jsonl") else ("Frage", "Antwort") if "Frage" in content else ("1", "2")
    advised = OPTION.findall(str(refusal.value))
    assert advised
    for option, _, value in (one.partition(" ") for one in advised):
        for placeholder, real in zip(("CONTEXT|A", "REPLY|B"), names, strict=True):
            value = re.sub(rf"\b(?:{placeholder})\b", real, value)
        given = {option[2:]: value} if value else {"header": option == "--header"}
        content = json_lines([{"x": A, "y": B}, {"x": B, "y": C}]) if name.endswith("jsonl") else content
        path.write_text(content)
        if "speaker=" not in value or len(content.splitlines()) > 1:  # One message is no conversation.
            assert mpdl_jax.read(path, kind, **given), given
