"""Random conversations, written in each layout that the readers take. The benchmark and the tests read them back."""

import csv
import io
import json
import random
import textwrap
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
import yaml

Conversation = list[tuple[str, str]]  # Speakers, who take turns, and their texts.
Conversations = Sequence[Conversation]
NAMES = ("Heron", "Otter", "Mrs Wren", "Zoë")
WORDS = "kettle gate mill pond café isn't blue cups goat lane stove naïve twice shut bring we the a near".split()  # noqa: SIM905


class Format(NamedTuple):
    write: Callable[[Conversations], str | bytes]
    named: bool = True  # Whether it has the speakers.
    divided: bool = True  # Whether it can hold several conversations.


def random_conversations(rng: random.Random, count: int) -> list[Conversation]:
    def text() -> str:
        clauses = (" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) for _ in range(rng.randint(1, 2)))
        return rng.choice((", ", "; ")).join(clauses).capitalize() + rng.choice(".?!")

    # Each ends with the second name and begins with the first, so that joined conversations still take turns.
    casts = ((NAMES[0], rng.choice(NAMES[1:])) for _ in range(count))
    return [[(name, text()) for _ in range(rng.randint(1, 3)) for name in cast] for cast in casts]


def write(path: Path, content: str | bytes) -> str:
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def _rows(talks: Conversations) -> Iterator[tuple[int, int, str, str]]:
    numbered = ((number, *turn) for number, talk in enumerate(talks) for turn in talk)
    return ((row, *rest) for row, rest in enumerate(numbered))  # type: ignore[misc]


def _table(header: str, rows: Iterable[Sequence[Any]], separator: str = ",") -> str:
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        chain([header.split(",")], rows)
    )
    return text.getvalue()


def _json_lines(items: Iterable[Any]) -> str:
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in items)


def _each(template: str) -> Callable[[Conversations], str]:
    return lambda talks: "".join(template.format(name=name, text=text) for _, _, name, text in _rows(talks))


def _scenes(heading: str, speech: Callable[[str, str], str]) -> Callable[[Conversations], str]:
    return lambda talks: "".join(heading + "".join(speech(*turn) for turn in talk) for talk in talks)


def _subtitles(talks: Conversations, cue: str) -> str:
    def time(seconds: int) -> str:
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

    return "".join(
        cue.format(n=row + 1, time=time(row + 40 * talk), name=name, text=text)
        for row, talk, name, text in _rows(talks)
    )


def _parquet(talks: Conversations) -> bytes:
    rows = [{"messages": [{"role": name, "content": text} for name, text in talk]} for talk in talks]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream := io.BytesIO())
    return stream.getvalue()


def _telegram(talks: Conversations) -> str:
    def message(name: str, text: str) -> dict[str, Any]:
        return {"type": "message", "from": name, "text": [text[:3], {"type": "bold", "text": text[3:]}]}

    notice = {"type": "service", "actor": NAMES[0], "action": "pin_message", "text": ""}
    chats = [{"name": "Tea", "messages": [notice, *(message(*turn) for turn in talk)]} for talk in talks]
    return json.dumps({"about": "", "chats": {"list": chats}}, indent=1)


def _discord(talks: Conversations) -> str:
    rows = [{"type": "Default", "content": text, "author": {"name": name}} for _, _, name, text in _rows(talks)]
    return json.dumps({"guild": {"name": "Mill"}, "messages": rows})


def _exchanges(talk: Conversation) -> Iterator[tuple[str, str]]:
    return ((first[1], second[1]) for first, second in zip(talk[::2], talk[1::2], strict=True))


def _parlai(talk: Conversation) -> str:
    return "\n".join(f"text:{text}\tlabels:{label}" for text, label in _exchanges(talk)) + "\tepisode_done:True\n"


def _persona_chat(talk: Conversation) -> str:
    lines = ["your persona: i keep a goat.", *(f"{text}\t{reply}\t\tno|{reply}" for text, reply in _exchanges(talk))]
    return "".join(f"{number} {line}\n" for number, line in enumerate(lines, 1))


def _transcript(talk: Conversation) -> str:
    return "\n".join(f"{name}: {text}" for name, text in talk)


def _texts(talk: Conversation) -> list[str]:
    return [text for _, text in talk]


def book(talks: Conversations, marks: str = "“”") -> str:
    """Its speech is the turns."""

    def paragraph(name: str, text: str) -> str:
        speech = marks[0] + text[:-1] + text[-1].replace(".", ",") + marks[1:]
        said = f"{speech} said {name}." + " Then the mill wheel turned, and the goat slept." * len(marks[1:])
        return textwrap.fill(said, 70) + "\n\n"

    story = _scenes("CHAPTER IV.\n\n", paragraph)(talks)
    return f"Notice\n\n*** START OF THE PROJECT GUTENBERG EBOOK A ***\n\n{story}*** END OF THE PROJECT GUTENBERG EBOOK"


def _packed(files: dict[str, str]) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return stream.getvalue()


def _paragraphs(template: str, talks: Conversations) -> str:
    return _scenes(template.format("SCENE II."), lambda name, text: template.format(f"{name.upper()}: {text}"))(talks)


def _docx(talks: Conversations) -> bytes:
    body = _paragraphs("<w:p><w:r><w:t>{}</w:t></w:r></w:p>", talks)
    space = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    return _packed({"word/document.xml": f'<w:document xmlns:w="{space}"><w:body>{body}</w:body></w:document>'})


def _html(talks: Conversations) -> str:
    return f"<html><body>{_paragraphs('<p>{}</p>', talks)}</body></html>"


def _epub(talks: Conversations) -> bytes:
    package = '<package><manifest><item id="a" href="a.xhtml"/></manifest><spine><itemref idref="a"/></spine></package>'
    container = '<container><rootfile full-path="a.opf"/></container>'
    return _packed({"META-INF/container.xml": container, "a.opf": package, "a.xhtml": _html(talks)})


def _chatgpt(talk: Conversation) -> dict[str, Any]:
    def node(number: int, name: str, text: str) -> dict[str, Any]:
        message = {"author": {"role": name}, "content": {"parts": [text]}}
        return {"id": f"n{number}", "parent": f"n{number - 1}", "children": [], "message": message}

    return {"current_node": f"n{len(talk) - 1}", "mapping": {f"n{n}": node(n, *turn) for n, turn in enumerate(talk)}}


def _claude(talk: Conversation) -> dict[str, Any]:
    return {"chat_messages": [{"uuid": "", "sender": a, "content": [{"type": "text", "text": b}]} for a, b in talk]}


def _tree(talk: Conversation) -> list[dict[str, Any]]:
    return [{"role": name, "text": text, "replies": _tree(talk[1:])} for name, text in talk[:1]]


def _card(talks: Conversations) -> str:
    examples = _scenes("<START>\n", lambda name, text: f"{'{{user}}' if name == NAMES[0] else '{{char}}'}: {text}\n")
    return json.dumps({"data": {"name": "Otter", "mes_example": examples(talks)}})


def _rendered(template: str) -> Callable[[Conversations], str]:
    def text(talk: Conversation) -> str:
        return "".join(template.format(*exchange) for exchange in _exchanges(talk))

    return lambda talks: _json_lines({"text": text(talk)} for talk in talks)


def _messages(row: Callable[[int, str, str], dict[str, Any]]) -> Callable[[Conversations], str]:
    return lambda talks: _json_lines(row(talk, name, text) for _, talk, name, text in _rows(talks))


_IPHONE = _each("[01.02.03, 09:00:00] {name}: {text}\n")
FORMATS = {
    "play.docx": Format(_docx),
    "play.epub": Format(_epub),
    "play.html": Format(_html),
    "play.md": Format(_scenes("# The mill\n\n", "**{}:** *{}*\n\n".format)),
    "chat.zip": Format(lambda talks: _packed({"_chat.txt": _IPHONE(talks), "photo.jpg": ""}), divided=False),
    "chatgpt.json": Format(lambda talks: json.dumps(list(map(_chatgpt, talks)))),
    "claude.json": Format(lambda talks: json.dumps(list(map(_claude, talks)))),
    "trees.jsonl": Format(lambda talks: _json_lines({"prompt": _tree(talk)[0]} for talk in talks)),
    "card.json": Format(_card, False),
    "tavern.jsonl": Format(_messages(lambda _, a, b: {"name": a, "is_user": True, "mes": b}), divided=False),
    "slack.jsonl": Format(
        _messages(lambda n, a, b: {"type": "message", "ts": 1, "thread_ts": n + 1, "user": a, "text": b})
    ),
    "flags.jsonl": Format(_messages(lambda n, a, b: {"chat_id": n, "is_human": a == NAMES[0], "message": b}), False),
    "chatml.jsonl": Format(_rendered("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"), False),
    "llama2.jsonl": Format(_rendered("<s>[INST] {} [/INST] {} </s>"), False),
    "separated.txt": Format(lambda talks: "".join(" [SEP] ".join(_texts(talk)) + "\n" for talk in talks), False),
    "wechat.csv": Format(
        lambda talks: _table("type_name,room_name,talker,msg", (("文本", *row[1:]) for row in _rows(talks)))
    ),
    "imessage.txt": Format(_each("May 14, 2024  9:00:10 AM\n{name}\n{text}\n\n"), divided=False),
    "line.txt": Format(lambda talks: "[LINE] Chat\n\n" + _each("09:00\t{name}\t{text}\n")(talks), divided=False),
    "script.csv": Format(lambda talks: _table("line,scene,character,dialogue", _rows(talks))),
    "messages.tsv": Format(lambda talks: _table("id,conversation_id,role,text", _rows(talks), "\t")),
    "transcripts.csv": Format(lambda talks: _table("id,dialogue", enumerate(map(_transcript, talks)))),
    "messages.jsonl": Format(
        lambda talks: _json_lines({"thread_id": n, "author": name, "body": text} for _, n, name, text in _rows(talks))
    ),
    "sharegpt.json": Format(
        lambda talks: json.dumps([{"conversations": [{"from": a, "value": b} for a, b in talk]} for talk in talks])
    ),
    "chats.parquet": Format(_parquet),
    "labels.txt": Format(_scenes("\n", "{}: {}\n".format)),
    "play.txt": Format(_scenes("SCENE II. A mill.\n\n", lambda a, b: f"{a.upper()}.\n[Aside] {b}\n\n")),
    "screenplay.txt": Format(
        _scenes("INT. MILL - DAY\n\nThe wheel turns.\n\n", lambda a, b: f"{' ' * 20}{a.upper()} (V.O.)\n     {b}\n\n")
    ),
    "whatsapp-iphone.txt": Format(_IPHONE, divided=False),
    "whatsapp-android.txt": Format(_each("1/22/23, 9:05 PM - {name}: {text}\n"), divided=False),
    "telegram.json": Format(_telegram),
    "discord.json": Format(_discord, divided=False),
    "discord.txt": Format(
        lambda talks: f"{'=' * 60}\nGuild: Mill\n\n" + _each("[1/2/2024 9:00 AM] {name}\n{text}\n\n")(talks),
        divided=False,
    ),
    "film.srt": Format(lambda talks: _subtitles(talks, "{n}\n{time},000 --> {time},900\n<i>{text}</i>\n\n"), False),
    "film.vtt": Format(
        lambda talks: "WEBVTT\n\n" + _subtitles(talks, "{time}.000 --> {time}.900\n<v {name}>{text}\n\n")
    ),
    "film.ass": Format(
        lambda talks: (
            "[Script Info]\n\n" + _subtitles(talks, "Dialogue: 0,{time}.00,{time}.90,A,{name},0,0,0,,{text}\n")
        )
    ),
    "daily.txt": Format(lambda talks: "".join(" __eou__ ".join(_texts(talk)) + " __eou__\n" for talk in talks), False),
    "parlai.txt": Format(lambda talks: "".join(map(_parlai, talks)), False),
    "persona.txt": Format(lambda talks: "".join(map(_persona_chat, talks)), False),
    "chatterbot.yml": Format(lambda talks: yaml.safe_dump({"conversations": list(map(_texts, talks))}), False),
    "turns.txt": Format(lambda talks: "\n\n".join("\n".join(_texts(talk)) for talk in talks), False),
}
