"""Scripts, chats, instruction sets and subtitles, with what is not speech in them."""

import json

import pytest

from data_pipeline.errors import UserError
from data_pipeline.readers import read_files

A, B, C = "Is the boat in?", "Not yet. It is late.", "Then we wait."
TALK = [(A, B), (B, C)]
USER, BOT = ({"role": role, "content": text} for role, text in (("user", A), ("assistant", B)))
LAST = {"role": "user", "content": C}
RULE = "=" * 62


def lines(*items):
    return "".join(json.dumps(item) + "\n" for item in items)


FILES = {
    "play.txt": (
        f"THE PIER\n\nACT I\n\nEnter MOLE and VOLE.\n\nMOLE (yawning): {A}\n\nVOLE: Not yet. [He sits.]\n"
        f"It is late.\n\n(A gull cries.)\n\nMOLE: {C}\n\nExeunt.\n",
        {"stage direction": 5, "scene heading": 1},
    ),
    "stops.txt": (f"MOLE. {A}\nVOLE. Not yet.\nVOLE. It is late.\nMOLE. {C}\n", {}),
    "screenplay.txt": (
        f"FADE IN:\n\nEXT. PIER - NIGHT\n\n      MOLE\n   {A}\nHe looks out.\n\n      VOLE (O.S.)\n     (tired)\n"
        f"   Not yet.\n\n      VOLE (CONT'D)\n   It is\n   late.\n\n      MOLE\n   {C}\n\nCUT TO:\n",
        {"stage direction": 4, "scene heading": 1},
    ),
    "excel.csv": (
        f"sep=;\nThe Pier;;\nScene;Character;Line\n1;Mole;{A}\n;;[Waves]\n;Vole;(softly) {B}\n;Mole;{C}\n2;Vole;Bye.\n",
        {"title or header": 2, "stage direction": 2, "conversation without a reply": 1},
    ),
    "android.txt": (
        "31/12/2023, 21:04 - Messages and calls are end-to-end encrypted.\n"
        '31/12/2023, 21:04 - Mole changed the subject to "boat: late"\n'
        f"31/12/2023, 21:05 - Mole: {A}\n31/12/2023, 21:05 - +44 7700 900123: <Media omitted>\n"
        "31/12/2023, 21:05 - +44 7700 900123: Not yet.\nIt is late. <This message was edited>\n"
        f"31/12/2023, 21:06 - Mole: This message was deleted\n31/12/2023, 21:06 - Mole: {C}\n",
        {"system notice": 3, "attachment": 1},
    ),
    "iphone.txt": (
        "[1/2/24, 9:00:00\u202fAM] Pier: \u200eMole created this group\n"
        f"[1/2/24, 9:00:01\u202fAM] Mole: {A}\n\u200e[1/2/24, 9:00:02\u202fAM] Vole: \u200eimage omitted\n"
        f"[1/2/24, 9:00:03\u202fAM] ~\u202fVole: {B}\n[1/2/24, 9:00:04\u202fAM] Mole: {C}\n",
        {"system notice": 1, "attachment": 1},
    ),
    "pasted.txt": (
        f"1/2/24, 09:00 - Mole: {A}\n1/2/24,\xa0 09:01\xa0-\xa0Vole:\xa0{B}\n1/2/24, 09:02 - Mole: {C}\n",
        {},
    ),
    "irc.log": (f"09:00 <m> {A}\n[09:01] * v nods\n09:01 <v> {B}\n09:02 <m> {C}\n", {"system notice": 1}),
    "finnish.txt": ("".join(f"2.1.2024 klo 21.00 - {n}: {t}\n" for n, t in zip("MVM", (A, B, C), strict=True)), {}),
    "shaw.txt": (f"McMOLE. {A}\n\nVOLE [rising] Not _yet_. It is late.\n\nMcMOLE. {C}\n", {}),
    "ibsen.txt": (f"_Mole_. {A}\n\n_Vole_. Not yet.\n\n_Vole_ (sadly). It is late.\n\n_Mole_. {C}\n", {}),
    "task.jsonl": (lines({"turns": [USER, BOT | {"role": "SYSTEM"}, LAST]}), {}),
    "addressed.csv": (f"speaker,target,utterance\nM,V,{A}\nV,M,{B}\nM,V,{C}\n", {"title or header": 1}),
    "users.csv": (f"user,message,response\nu1,{A},{B}\nu2,{B},{C}\n", {"title or header": 1}),
    "listed.csv": (
        'id,messages\n1,"' + json.dumps([USER, BOT, LAST]).replace('"', '""') + '"\n',
        {"title or header": 1},
    ),
    "plays.csv": (
        f"ActSceneLine,Player,PlayerLine\n1.1.1,M,{A}\n1.1.2,V,{B}\n1.1.3,M,{C}\n,M,SCENE II.\n1.2.1,V,Ho!\n",
        {"title or header": 1, "stage direction": 1, "conversation without a reply": 1},
    ),
    "discord.txt": (
        f"{RULE}\nGuild: Pier\n{RULE}\n\n[02-Jan-24 09:00 AM] mole\n{A}\n\n{{Reactions}}\nwave\n\n"
        f"[02-Jan-24 09:01 AM] vole\n\n{{Attachments}}\na.png\n\n[02-Jan-24 09:01 AM] vole\n{B}\n\n"
        f"[02-Jan-24 09:02 AM] mole\n{C}\n\n{RULE}\nExported 4 message(s)\n{RULE}\n",
        {"title or header": 3, "attachment": 1, "line of an attachment or a reaction": 4},
    ),
    "discord.csv": (
        f"AuthorID,Author,Date,Content,Files\n1,mole,x,<@2> {A},\n2,vole,x,,a.png\n2,vole,x,{B},\n1,mole,x,{C},\n",
        {"title or header": 1, "attachment": 1, "mention or custom emoji": 1},
    ),
    "telegram.json": (
        json.dumps(
            {
                "messages": [
                    {"type": "message", "from": "Mole", "text": A},
                    {"type": "message", "from": "Vole", "photo": "a.jpg", "text": ""},
                    {"type": "message", "from": "Vole", "forwarded_from": "News", "text": "Storm due"},
                    {"type": "message", "from": "Vole", "text": B},
                    {"type": "message", "from": "Mole", "text": C},
                ]
            }
        ),
        {"attachment": 1, "forwarded message": 1},
    ),
    "newest-first.json": (
        json.dumps(
            {
                "messages": [
                    {"sender_name": n, "timestamp_ms": t, "content": c}
                    for n, t, c in zip("mvm", (3, 2, 1), (C, B, A), strict=True)
                ]
            }
        ),
        {},
    ),
    "interleaved.csv": (
        f"conv_id,turn,text\na,2,{B}\nb,1,Hm.\na,1,{A}\na,3,{C}\n",
        {"title or header": 1, "conversation without a reply": 1},
    ),
    "tree.jsonl": (
        lines(
            *({"id": n, "reply_to": to, "text": text} for n, to, text in (("a", None, A), ("b", "a", B), ("c", "b", C)))
        ),
        {},
    ),
    "hh.jsonl": (
        lines({"chosen": f"\n\nHuman: {A}\n\nAssistant: {B}\n\nHuman: {C}", "rejected": "Human: no"}),
        {"text under 'rejected'": 1},
    ),
    "guanaco.jsonl": (lines({"text": f"### Human: {A}### Assistant: {B}### Human: {C}"}), {}),
    "preferences.jsonl": (lines({"prompt": [USER, BOT], "chosen": [LAST], "rejected": [BOT]}), {}),
    "whole-preferences.jsonl": (lines({"prompt": A, "chosen": [USER, BOT, LAST], "rejected": [USER]}), {}),
    "context-list.jsonl": (lines({"context": [A, B], "response": C}), {}),
    "persona.json": (
        json.dumps({"train": [{"utterances": [{"history": [A, B], "candidates": ["No.", C]}]}], "valid": [{}]}),
        {"item of another split": 1, "text under 'candidates'": 1},
    ),
    "film.srt": (
        f"1\n00:00:01,000 --> 00:00:02,000\n[gulls]\n\n2\n00:00:03,000 --> 00:00:04,000\n- {A}\n- Not yet. It\n\n"
        f"3\n00:00:05,000 --> 00:00:06,000\n{{\\an8}}is late.\n\n4\n00:00:07,000 --> 00:00:08,000\n♪ Row, row ♪\n\n"
        f"5\n00:00:09,000 --> 00:00:10,000\nMOLE: {C}\n\n6\n00:09:00,000 --> 00:09:01,000\nDawn.\n",
        {"stage direction": 1, "song": 1, "conversation without a reply": 1},
    ),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_only_what_was_said_is_read_and_the_rest_is_counted(read, name, encoding, line_end):
    content, left_out = FILES[name]
    corpus = read(name, content.replace("\n", line_end).encode(encoding))
    assert (corpus.records, corpus.left_out) == (TALK, left_out)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Answer.", "input": A, "output": B},
        {"context": A, "instruction": "Answer.", "response": B, "category": "qa"},
        {"system": "Be brief.", "question": "Answer.", "input": A, "chosen": B, "rejected": C},
    ],
)
def test_a_second_input_field_belongs_to_the_context(read, row):
    table = ",".join(row) + "\n" + ",".join(row.values())
    assert read("a.jsonl", lines(row)).records == read("a.csv", table).records == [(f"Answer. {A}", B)]


def test_posts_and_quotations_are_not_taken_for_scripts(read):
    posts = ["got tea", "Update: it was cold", "Reminder: nap", "Update: napped (twice)", "Reminder: tea"]
    assert read("a.txt", "\n".join(posts), "text").records == [(post,) for post in posts]
    assert read("a.csv", "character,quote\nMole,Dig (or not).", "text").records == [("Dig (or not).",)]


def test_a_log_in_an_unknown_layout_is_refused(read):
    with pytest.raises(UserError, match=r"a time or a name.*--layout lines"):
        read("a.txt", "".join(f"Mole — Today at 9:0{n} PM\n{text}\n" for n, text in enumerate((A, B, C))))


def test_a_wrong_speaker_lists_the_right_ones(read):
    with pytest.raises(UserError, match=r"no speaker 'Rat'. Choose one of: MOLE \(2\), VOLE \(2\)"):
        read("a.txt", FILES["stops.txt"][0], speaker="Rat")
    with pytest.raises(UserError, match="It names none"):
        read("a.txt", f"{A}\n{B}\n", speaker="Rat")


@pytest.mark.parametrize(
    ("name", "content", "kind", "said", "settled", "records"),
    [
        (
            "a.csv",
            f"Vraag,Antwoord\n{A},{B}\n",
            "dialogue",
            "'Vraag', 'Antwoord'.*--header",
            {"header": True},
            TALK[:1],
        ),
        ("a.csv", f"Vraag,Antwoord\n{B},{A}\n", "dialogue", "--columns", {"columns": "antwoord,vraag"}, TALK[:1]),
        (
            "a.tsv",
            f"Reply\tI shall not\n{A}\t{B}",
            "dialogue",
            "--no-header",
            {"header": False},
            [("Reply", "I shall not"), (A, B)],
        ),
        (
            "a.csv",
            f"w,x,y,z\n{A},no.,{B},so.\n",
            "dialogue",
            "4 columns of text.*--columns",
            {"columns": "w,y"},
            TALK[:1],
        ),
        (
            "a.tsv",
            f"Mole\t{A}\nVole\t{B}\nMole\t{C}\n",
            "dialogue",
            "speaker=1,text=2",
            {"columns": "speaker=1,text=2"},
            TALK,
        ),
        ("a.csv", f"original,pirate\n{A},{B}\n", "transfer", "'original', 'pirate'", {"header": True}, TALK[:1]),
        ("a.jsonl", lines({"q": A, "a": B}), "dialogue", "fields are q, a.*--columns", {"columns": "q,a"}, TALK[:1]),
        ("a.tsv", f"<p>{A}</p>\t{B}<br>\n", "dialogue", "'<p>'.*--markup strip", {"markup": "strip"}, TALK[:1]),
        ("a.txt", "Use <b> here.\n", "text", "--markup keep", {"markup": "keep"}, [("Use <b> here.",)]),
        (
            "a.txt",
            "Al: a\nb\nc\nBo: d\ne\nf\nAl: g\nh\nBo: i",
            "text",
            "--layout",
            {"layout": "script"},
            [("a b c",), ("d e f",), ("g h",), ("i",)],
        ),
        (
            "a.csv",
            f"context,reply,tone\n{A},{B},1\n",
            "test",
            "none is the style",
            {"columns": "tone,context,reply"},
            [("1", A, B)],
        ),
    ],
)
def test_a_refusal_shows_what_was_seen_and_the_flag_that_settles_it(read, name, content, kind, said, settled, records):
    with pytest.raises(UserError, match=said):
        read(name, content, kind)
    assert read(name, content, kind, **settled).records == records


@pytest.mark.parametrize(
    ("header", "swapped"),
    [("original,rewrite", False), ("modern,original", False), ("original,modern", True), ("pirate,modern", True)],
)
def test_original_is_the_side_that_the_other_name_leaves(read, header, swapped):
    assert read("a.csv", f"{header}\n{A},{B}\n", "transfer").records == [(B, A) if swapped else (A, B)]


def test_several_files_and_folders_are_one_corpus(tmp_path):
    for name, pair in (("train-10.tsv", (B, C)), ("train-2.tsv", (A, B)), ("test.tsv", (C, A))):
        (tmp_path / name).write_text("\t".join(pair))
    (tmp_path / "README.md").write_text("About")
    assert read_files([str(tmp_path / "train-2.tsv"), str(tmp_path / "train-10.tsv")], "dialogue").records == TALK
    corpus = read_files([str(tmp_path)], "transfer")
    assert (corpus.records, corpus.left_out) == (TALK, {"file that is no corpus": 1, "file of another split": 1})
    (tmp_path / "lines.txt").write_text(A)
    with pytest.raises(UserError, match="--layout aligned"):
        read_files([str(tmp_path / "test.tsv"), str(tmp_path / "lines.txt")], "transfer")


def test_the_cornell_corpus_needs_its_conversations(tmp_path):
    said = enumerate(zip(("MOLE", "VOLE", "MOLE"), (A, B, C), strict=True))
    rows = [f"L{n} +++$+++ u +++$+++ m +++$+++ {name} +++$+++ {text}\n" for n, (name, text) in said]
    (tmp_path / "movie_lines.txt").write_text("".join(reversed(rows)))
    with pytest.raises(UserError, match="movie_conversations"):
        read_files([str(tmp_path)], "dialogue")
    (tmp_path / "movie_conversations.txt").write_text("u +++$+++ u +++$+++ m +++$+++ ['L0', 'L1', 'L2']\n")
    assert read_files([str(tmp_path)], "dialogue").records == TALK


def test_the_data_command_gives_earlier_turns(tmp_path, mpdl):
    (tmp_path / "a.txt").write_text(FILES["stops.txt"][0])
    asked = ("data", "a.txt", "--kind", "dialogue")
    assert "Speakers: MOLE (2), VOLE (2)" in mpdl(*asked).out
    assert mpdl(*asked, "--dump", "--history", 1).out == lines([[A], B], [[A, B], C])
    assert mpdl(*asked, "--dump", "--history", 4, "--speaker", "mole").out == lines([[A, B], C])
