import gzip
import io
import json
import textwrap
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.files import stream_lines
from data_pipeline.readers import read_files
from data_pipeline.text import restore
from tests.data.saved import PAIRS, SAVED, TSV, json_lines, table
from tests.toy import finish, start


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_records(read, name):
    assert read(name, SAVED[name]).records == PAIRS


def test_an_encoding_that_is_not_utf8_is_named(read, caplog):
    assert read("a.tsv", "It’s a café\tvoilà\n".encode("cp1252")).layout.endswith("read as Windows-1252")
    assert read("a.tsv", TSV.encode("utf-16")).layout.endswith("read as UTF-16")
    assert "read as" not in read("a.tsv", TSV).layout
    assert list(stream_lines(io.BytesIO(b"tea\ncaf\xe9\n"), "input")) == ["tea", "café"]
    assert caplog.messages == ["input is not UTF-8, and is read as Windows-1252."]


def test_a_stray_quote_in_a_tsv_never_joins_lines(read):
    assert read("a.tsv", 'hi\t"so I said\nwhat\tnothing"\n').records == [("hi", '"so I said'), ("what", 'nothing"')]


def test_conversations_become_pairs(read):
    said = [
        ("system", "Be nice"),
        ("user", "a"),
        ("user", "b"),
        ("assistant", [{"type": "text", "text": "c"}]),
        ("user", "d"),
    ]
    corpus = read("a.jsonl", json_lines([{"messages": [{"role": role, "content": text} for role, text in said]}]))
    assert corpus.records == [("a b", "c"), ("c", "d")]
    assert corpus.left_out == {"system or tool message": 1}
    assert read("a.tsv", "0.0 hi EOS 1.0 hello\t1.0 bye\n").records == [("hi", "hello"), ("hello", "bye")]


def test_prose_becomes_sentences_and_lines_stay_lines(read):
    sentences = [
        "Mr. Hale walked down to the old harbour at dawn.",
        "Was the boat ready?",
        "It was not!",
    ] * 8
    expected = [(sentence,) for sentence in sentences]
    assert read("long.txt", " ".join(sentences), "text").records == expected
    assert read("wrapped.txt", textwrap.fill(" ".join(sentences), 60), "text").records == expected
    lines = [
        "well, that is one way to see it i guess",
        "Yes. No. Maybe, so.",
        "sure, but who is going to pay for all that",
    ]
    for name, header in (("lines.txt", ""), ("lines.csv", ""), ("headed.csv", "Text\n")):
        assert read(name, header + "\n".join(lines), "text").records == [(line,) for line in lines]


@pytest.mark.parametrize(
    ("broken", "plain"),
    [
        ("don&apos;t &amp; won&amp;#39;t", "don't & won't"),
        ("I do n't , and it 's so .", "I don't, and it's so."),
        ('He said " no " ( twice ) !', 'He said "no" (twice)!'),
        ("I don 't and can 't", "I don't and can't"),
        ("out upon 't", "out upon 't"),
        ("i ' th ' world", "i' th' world"),
        *((text, text) for text in ("ok :) see .NET at .5", "AT&T &copy x", "say 'tis so")),
    ],
)
def test_tokenisation_is_undone(broken, plain):
    assert restore(broken) == plain


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\tc\nd\te\tf\n", "line 1: 3 columns of text"),
        ("a.csv", "context,reply\na,b\nwell, yes,no\n", "line 3: 3 cells"),
        ("a.csv", 'context,reply\na,"b\nc,d\n', "line 2: a quoted cell"),
        ("a.csv", "context,reply,Reply\na,b,c\n", "line 1: two columns"),
        ("a.jsonl", '["a", "b"]\n["c", \n', "line 2: not valid JSON"),
        ("a.jsonl", '{"foo": "a", "bar": "b"}\n', "line 1: the fields are foo, bar"),
        ("a.jsonl", '["a", "\\ud83d"]\n', "surrogate"),
        ("a.tsv", b"\x81\xdc\xdc\xdc\t\x8d\n", "Save the whole file as UTF-8"),
        ("a.csv", b"PK\3\4", "Excel"),
        ("a.gz", gzip.compress(TSV.encode(), mtime=0)[:-9], "damaged gzip"),
        ("a.tsv", "", "no records"),
    ],
)
def test_an_ambiguous_file_is_refused_by_name_line_and_cause(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_what_is_past_a_limit_is_refused_quickly(read, tmp_path):
    bomb = gzip.compress(b"a" * (limits.RATIO_FREE_BYTES + 1))
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(limits.MAX_FILE_BYTES + 1)
    began = time.process_time()
    for name, content, message in [
        ("a.txt", "a" * (limits.MAX_LINE_CHARACTERS + 1), "line 1: longer than"),
        ("a.gz", bomb, "unpacks to more"),
        ("a.json", "[" * 200 + "]" * 200, "nested more than"),
        ("b.json", "[" * 10**6, "nested more than"),
    ]:
        with pytest.raises(UserError, match=message):
            read(name, content)
    with pytest.raises(UserError, match="larger than"):
        read_files([str(tmp_path / "huge.txt")], "text")
    assert time.process_time() - began < 10


def test_aligned_files_pair_up_or_say_why_not(tmp_path):
    names = [str(tmp_path / name) for name in "ab"]
    (tmp_path / "a").write_text("one\n\nthree\u2028more\n")
    (tmp_path / "b").write_text("uno\ndos\ntres")
    corpus = read_files(names, "transfer")
    assert (corpus.records, corpus.first_left_out) == ([("one", "uno"), ("three more", "tres")], {"empty s0": "line 2"})
    (tmp_path / "b").write_text("uno\n")
    with pytest.raises(UserError, match=r"a has 3 lines and .*b has 1, so line 2"):
        read_files(names, "transfer")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_streamed_lines_keep_their_count(encoding):
    assert list(stream_lines(io.BytesIO("café\r\n\r\nb\x0bc".encode(encoding)), "input")) == ["café", "", "b\x0bc"]


TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), min_size=1).filter(restore)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5),
    st.sampled_from(",;"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_whatever_the_csv_and_json_libraries_write_is_read_back(tmp_path_factory, pairs, delimiter, encoding):
    folder, expected = tmp_path_factory.mktemp("written"), [tuple(map(restore, pair)) for pair in pairs]
    (folder / "a.csv").write_bytes(table([("context", "reply"), *pairs], delimiter).encode(encoding))
    (folder / "a.jsonl").write_bytes(json_lines(pairs).encode(encoding))
    assert [read_files([str(folder / name)], "dialogue").records for name in ("a.csv", "a.jsonl")] == [expected] * 2


def test_a_tfds_dataset_is_read_without_tensorflow(tmp_path):
    import tensorflow_datasets as tfds

    class Chats(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict({"context": tfds.features.Text(), "reply": tfds.features.Text()}),
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from ((number, {"context": a, "reply": b}) for number, (a, b) in enumerate(PAIRS))

    builder = Chats(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    assert sorted(read_files([f"tfds:{builder.data_dir}"], "dialogue").records) == sorted(PAIRS)


def test_the_data_command_shows_what_it_read_and_imports_no_jax(tmp_path, mpdl):
    (tmp_path / "a.tsv").write_text("informal\thi\t\x1b[31m[b]yo\n1\thi\t\n")
    script = "import sys; sys.modules['jax'] = None; from mpdl_jax.cli import main; main()"
    assert "train" in finish(start("--help", program=("-c", script)))[0]
    shown, _ = finish(start("data", tmp_path / "a.tsv", "--kind", "test", program=("-c", script)))
    assert "1 (empty reply; first at line 2)" in shown
    assert "\\x1b[31m[b]yo" in shown
    assert json.loads(mpdl("data", "a.tsv", "--kind", "test", "--dump").out) == [0, "hi", "\x1b[31m[b]yo"]


def test_data_takes_the_users_style_names(tmp_path, mpdl):
    (tmp_path / "a.jsonl").write_text('{"pirate": "ahoy", "everyday": "hello"}')
    shown = mpdl("data", "a.jsonl", "--kind", "transfer", "--dump", "--styles", "everyday", "pirate").out
    assert json.loads(shown) == ["hello", "ahoy"]
