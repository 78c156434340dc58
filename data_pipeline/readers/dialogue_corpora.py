"""The text layouts of well-known dialogue corpora."""

import re
from collections.abc import Callable

import yaml

from data_pipeline.readers.transcripts import rendered, separated
from data_pipeline.readers.unread import count_unread
from data_pipeline.readers.values import text_of
from data_pipeline.records import Corpus, Turn, unnamed

Reader = Callable[[list[str], Corpus], None]
CORNELL = " +++$+++ "
_WEIGHTED_TURN = re.compile(r"[01]\.0 ")
_PARLAI_FIELD = re.compile(r"(?:text|labels|eval_labels|id|episode_done|label_candidates|reward):")
_NUMBERED = re.compile(r"(\d{1,6}) (.*)")
_PERSONA = re.compile(r"(?:your|partner's) persona: ")


def reader_of(lines: list[str]) -> Reader | None:
    start = [line for line in lines[:50] if line.strip()]
    if not start:
        return None
    weighted = [_WEIGHTED_TURN.match(line) and _WEIGHTED_TURN.match(line.rpartition("\t")[2]) for line in start]
    numbered = all(_NUMBERED.match(line) and ("\t" in line or _PERSONA.search(line)) for line in start)
    signs = {
        _read_dialogpt: all(line.count("\t") == 1 for line in start) and (all(weighted) or " EOS " in "".join(start)),
        _read_daily_dialog: all(line.rstrip().endswith("__eou__") for line in start),
        _read_parlai: all(map(_PARLAI_FIELD.match, start)) and any(re.search(r"\t\w*labels:", line) for line in start),
        _read_persona_chat: numbered and [line.split()[0] for line in start[:2]] in (["1", "2"], ["1", "1"]),
        _read_separated: sum("\t" in line for line in start) < len(start) / 2
        and sum(bool(separated([line], "")) for line in start) > len(start) / 2,
        _read_rendered: bool(rendered(start[0] + "\n", "")) and start[0].lstrip()[0] in "<[",
        _read_cornell: all(CORNELL in line for line in start),
    }
    return next((reader for reader, found in signs.items() if found), None)


def read_chatterbot(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "ChatterBot's YAML"
    text, advice = "\n".join(lines), "A YAML corpus needs `conversations`, each a list of turns. Or save it as JSON."
    try:
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text, yaml.BaseLoader)):
            raise yaml.YAMLError("it has an alias")
        document = yaml.load(text, yaml.BaseLoader)  # It makes only strings, so `yes` stays a word.
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise corpus.error("as YAML", f"{' '.join(str(error).split())[:200]}. {advice}") from error
    conversations = document.get("conversations") if isinstance(document, dict) else document
    if not (isinstance(conversations, list) and all(isinstance(turns, list) for turns in conversations)):
        raise corpus.error("as YAML", f"it has no conversations. {advice}")
    for number, turns in enumerate(conversations, 1):
        where = f"conversation {number}"
        corpus.add_conversation(unnamed([text_of(turn, where, corpus) for turn in turns], where))
    count_unread([("the file", document)], corpus)


def _numbered(lines: list[str]) -> list[tuple[str, str]]:
    return [(f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]


def _read_dialogpt(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "DialoGPT's training format"
    for where, line in _numbered(lines):
        turns = [turn[4:] if _WEIGHTED_TURN.match(turn) else turn for turn in re.split(r"\t| EOS ", line)]
        corpus.add_conversation(unnamed(turns, where))


def _read_daily_dialog(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "DailyDialog's format"
    for where, line in _numbered(lines):
        corpus.add_conversation(unnamed(line.rstrip().removesuffix("__eou__").split("__eou__"), where))


def _read_separated(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "a conversation a line, with a separator between its turns"
    for where, line in _numbered(lines):
        corpus.add_conversation(separated([line], where) or unnamed([line], where))


def _read_rendered(lines: list[str], corpus: Corpus) -> None:
    """A conversation begins with a system turn, with the template's first token, or after a blank line."""
    corpus.layout = "conversations in a chat template"
    starts = re.split(
        r"(?m)^(?=<s>|<bos>|<\|begin_of_text|<\|im_start\|>system|<\|system)|(?<=>)\n\n(?=<)", "\n".join(lines)
    )
    for number, text in enumerate(filter(str.strip, starts), 1):
        where = f"conversation {number}"
        corpus.add_conversation(turns) if (turns := rendered(text, where)) else corpus.skip("other text", where)


def _read_parlai(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "ParlAI's format"
    turns: list[Turn] = []
    for where, line in _numbered(lines):
        fields = dict(cell.partition(":")[::2] for cell in line.split("\t"))
        reply, *others = fields.get("labels", fields.get("eval_labels", "")).split("|")
        if strays := sum(":" not in cell for cell in line.split("\t") if cell.strip()):
            corpus.skip("text without a field", where, strays)
        if others:
            corpus.skip("further label", where, len(others))
        if wrong := {*fields.get("label_candidates", "").split("|")} - {reply, ""}:
            corpus.skip("wrong candidate", where, len(wrong))
        for text in (fields.get("text", ""), reply):
            parts = text.replace("__PIPE__", "|").replace("\\t", " ").split("\\n")
            turns += _spoken([part for part in parts if not _is_persona(part, where, corpus)], where)
        if fields.get("episode_done", "").strip().lower() in ("true", "1"):
            corpus.add_conversation(turns)
            turns = []
    corpus.add_conversation(turns)


def _read_persona_chat(lines: list[str], corpus: Corpus) -> None:
    corpus.layout = "PersonaChat's format"
    turns: list[Turn] = []
    for where, line in _numbered(lines):
        if not (found := _NUMBERED.match(line)):
            raise corpus.error(where, "this line has no number, as the lines before it have. Fix or remove it.")
        if found[1] == "1":
            corpus.add_conversation(turns)
            turns = []
        if not _is_persona(found[2], where, corpus):
            cells = found[2].split("\t")
            turns += (turn for text in cells[:2] for turn in _spoken([text], where))
            if wrong := "".join(cells[3:]).count("|"):
                corpus.skip("wrong candidate", where, wrong)
    corpus.add_conversation(turns)


def _is_persona(text: str, where: str, corpus: Corpus) -> bool:
    if found := bool(_PERSONA.match(text)):
        corpus.skip("persona line", where)
    return found


def _spoken(parts: list[str], where: str) -> list[Turn]:
    return [] if (text := " ".join(parts)).strip() == "__SILENCE__" else [Turn(text, where)]


def _read_cornell(lines: list[str], corpus: Corpus) -> None:
    """`lines` are those of movie_lines.txt, and for dialogue those of movie_conversations.txt too."""
    corpus.layout = "the Cornell Movie-Dialogs format"
    said: dict[str, Turn] = {}
    conversations = []
    for where, line in _numbered(lines):
        cells = f"{line} ".split(CORNELL, 4)
        if len(cells) == 5 and re.fullmatch(r"L\d+", cells[0]):
            said[cells[0]] = Turn(re.sub(r"</?[ubiUBI]>", "", cells[4]), where, cells[3])
        elif len(cells) == 4 and cells[3].startswith("['L"):
            conversations.append((where, re.findall(r"L\d+", cells[3])))
        else:
            corpus.skip("metadata", where)
    if corpus.kind == "text":
        corpus.add_conversation(said.values())
        return
    if not conversations:
        raise corpus.error("line 1", "these lines are not in order. Give movie_lines.txt with movie_conversations.txt.")
    for where, names in conversations:
        if missing := [name for name in names if name not in said]:
            raise corpus.error(where, f"there is no line {missing[0]}. Give the whole movie_lines.txt too.")
        corpus.add_conversation(said[name] for name in names)
