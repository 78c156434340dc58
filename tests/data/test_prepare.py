import hashlib
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from data_pipeline import corpora, downloads, token_cache
from data_pipeline.chitchat import keep_on_topic, read_chitchat
from data_pipeline.errors import UserError
from data_pipeline.prepare import prepare
from data_pipeline.records import Corpus
from data_pipeline.spec import DataSpec
from data_pipeline.text import COMMONEST_WORDS
from mpdl_jax.models.pretrained import load_tokenizer
from tests.data.layouts import write_data_folder
from tests.tiny import write_tiny_model
from tests.toy import ANSWERS, COLOURS, dialogue_rows, transfer_rows, write_rows

PAPER = DataSpec(dialogue="tcfc", transfer="gyafc", style_text="tcfc", test="tcfc")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(str(write_tiny_model(tmp_path_factory.mktemp("base"))))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPDL_CACHE_DIR", str(tmp_path / "cache"))
    return write_data_folder(tmp_path / "data")


def test_tcfc_and_gyafc_are_read_as_shipped(folder, tokenizer):
    data = prepare(PAPER, tokenizer, folder, 0)
    for sides, expected in (
        (("contexts", "replies"), dialogue_rows()),
        (("transfer_s0", "transfer_s1"), transfer_rows()),
    ):
        train, held_out = (
            set(zip(*(getattr(split, side).texts() for side in sides), strict=True))
            for split in (data.train, data.validation)
        )
        assert train | held_out == set(expected)
        assert held_out and not {first for first, _ in train} & {first for first, _ in held_out}
    assert [len(cases) for cases in data.rewrite_test] == [8, 6]
    assert len(data.rewrite_test[1][0].references) == 4
    assert sum(row.style for row in data.test) == 2 * len(data.test) / 3

    for file in (folder / "tcfc").iterdir():
        shutil.move(file, folder)
    assert prepare(PAPER, tokenizer, folder, 0).checksums == data.checksums


def test_over_long_rows_are_counted_and_test_text_in_training_is_warned_of(folder, tokenizer):
    data = prepare(PAPER.model_copy(update={"max_tokens": 5}), tokenizer, folder, 0)
    long = sum(max(map(len, tokenizer.encode(row))) > 5 for row in dialogue_rows())
    assert data.statistics[0].left_out == ({"over 5 tokens": long} if long else {})
    assert any("also in the dialogue training data" in warning for warning in data.warnings)
    path = write_rows(folder / "long.tsv", [("Is it a cat?", "It is a dog."), ("cat " * 50, "dog")])
    assert prepare(PAPER.model_copy(update={"dialogue": (path,)}), tokenizer, folder, 0).statistics[0].left_out == {
        "over 44 tokens": 1
    }


def test_subsets_are_nested_and_seeded(folder, tokenizer):
    def subset(size, seed=0):
        return set(
            prepare(PAPER.model_copy(update={"transfer_size": size}), tokenizer, folder, seed).train.transfer_s0.texts()
        )

    assert len(subset(5)) == 5
    assert subset(5) < subset(20)
    assert subset(5) != subset(5, seed=1)
    with pytest.raises(UserError, match="Lower it"):
        subset(999)


def test_the_clearest_pairs_gain_the_style_and_keep_the_rest(folder, tokenizer):
    plain = [f"I see the {colour} {animal}" for colour in COLOURS for animal in ANSWERS]
    clear = [(text, text.replace("I", "thou").replace("the", "thy")) for text in plain]
    timid = [(text, text.replace("see", "have")) for text in plain[:3]] + [(text, f"{text} cat") for text in plain[3:]]
    loose = [(text, f"thou {verb}") for text, verb in zip(plain, ("like", "know", "do"), strict=False)]
    spec = DataSpec(
        dialogue="tcfc", transfer=write_rows(folder / "pairs.tsv", timid + clear + loose), validation_size=0
    )
    data, every = (prepare(spec.model_copy(update={"clearest_pairs": n}), tokenizer, folder, 0) for n in (16, 99))
    assert list(zip(data.train.transfer_s0.texts(), data.train.transfer_s1.texts(), strict=True)) == clear
    assert "19 (not among the clearest pairs)" in str(data.statistics[1])
    assert len(data.train.style_text) == len(data.whole.transfer_s0) == len(every.train.transfer_s0) == 35


def test_conversations_are_held_out_whole(folder, tokenizer):
    (folder / "chats.jsonl").write_text(
        "".join(json.dumps([f"{chat} {turn}" for turn in range(4)]) + "\n" for chat in range(50))
    )
    data = prepare(PAPER.model_copy(update={"dialogue": (str(folder / "chats.jsonl"),)}), tokenizer, folder, 0)
    train, held_out = ({text.split()[0] for text in split.contexts.texts()} for split in (data.train, data.validation))
    assert len(held_out) == 5
    assert not train & held_out


def test_short_conversations_fill_the_room_that_long_ones_leave(folder, tokenizer):
    chats = ([f"{chat} {turn}" for turn in range(2 if chat % 4 else 18)] for chat in range(200))
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    spec = PAPER.model_copy(update={"dialogue": (str(folder / "chats.jsonl"),), "validation_size": 50})
    assert len(prepare(spec, tokenizer, folder, 0).validation.contexts) == 50


def test_the_cache_is_used_and_is_redone_when_stale_or_damaged(folder, tokenizer, monkeypatch, tmp_path):
    calls, real = [], token_cache._tokenize
    monkeypatch.setattr(token_cache, "_tokenize", lambda *arguments: calls.append(1) or real(*arguments))

    def contexts():
        calls.clear()
        return prepare(PAPER, tokenizer, folder, 0).train.contexts.texts(), len(calls)

    first, _ = contexts()
    assert contexts() == (first, 0)
    for number, path in enumerate((tmp_path / "cache/tokens").glob("*/tokens.npy")):
        path.write_bytes(path.read_bytes()[:-4] + b"\1\0\0\0" * (number % 2))
    assert contexts() == (first, 3)
    write_rows(next((folder / "tcfc").glob("*dialogue*")), [(0, "new", "rows")])
    assert contexts() == (["new"], 1)


def test_downloads_are_checked_and_a_cut_off_one_is_redone(folder, tmp_path, monkeypatch):
    served = (
        shutil.copytree(folder / "sdgc", tmp_path / "www" / downloads.DOWNLOADS["sdgc"].path) / "SDGC_1000_test.txt"
    )
    content = served.read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "www")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MPDL_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match="checksum is wrong"):
            corpora.locate(["sdgc"], "test", tmp_path)
        monkeypatch.setitem(downloads.DOWNLOADS["sdgc"].files, served.name, hashlib.sha256(content).hexdigest())
        (fetched,) = corpora.locate(["sdgc"], "test", tmp_path).files
        fetched.write_bytes(content[:20])
        assert corpora.locate(["sdgc"], "test", tmp_path).files[0].read_bytes() == content
        server.shutdown()


def test_the_real_corpora_match_the_pins(real_data_dir):
    for name, download in downloads.DOWNLOADS.items():
        assert {
            file: hashlib.sha256((real_data_dir / name / file).read_bytes()).hexdigest() for file in download.files
        } == download.files
    shakespeare = corpora.locate(["shakespeare"], "transfer", real_data_dir)
    assert [len(read().records) for read in (shakespeare.read, shakespeare.read_validation)] == [18_395, 1218]
    assert len({context for _, context, _ in corpora.locate(["sdgc"], "test", real_data_dir).read().records}) == 999


def test_chitchat_pairs_are_filtered(tmp_path):
    turns = [
        ["Do you ski?", "just curious"],
        ["haha", "Only in winter"],
        ["lol"],
        ["My name is Sam"],
        ["see www.example.org"],
    ]
    (tmp_path / "dataset.json").write_text(
        json.dumps({"id": {"messages": [[{"text": text} for text in turn] for turn in turns]}})
    )
    read_chitchat(tmp_path / "dataset.json", corpus := Corpus("dialogue", "chitchat"))
    assert corpus.records == [("Do you ski?", "Only in winter")]
    assert corpus.left_out.total() == 3


def test_the_on_topic_subset_keeps_replies_that_take_up_a_word_and_counts_the_rest():
    common = " ".join(["the", *(f"w{number}" for number in range(COMMONEST_WORDS - 1))])
    corpus = Corpus("dialogue", "chitchat")
    for number, pair in enumerate(
        [
            ("do you ski haha", "lol, i ski in winter :)"),
            ("Where is the cat?", "Under the bed"),
            ("I like green tea", "Green tea"),
            *[("Anything?", common)] * 5,
        ]
    ):
        corpus.add(pair, "", number)
    kept = keep_on_topic(corpus)
    assert (kept.records, kept.conversations) == ([("Do you ski.", "I ski in winter.")], [0])
    assert kept.left_out == {"no word of the context is taken up": 1, "an echo": 1, "over 20 words": 5}


def test_two_corpora_from_one_file_do_not_share_a_cache_entry(tmp_path, monkeypatch, tokenizer):
    pairs = [(f"Is it {number}?", f"Maybe it could be {number + number % 2}") for number in range(100)]
    chats = {number: {"messages": [[{"text": text}] for text in pair]} for number, pair in enumerate(pairs)}
    (tmp_path / "dataset.json").write_text(json.dumps(chats))
    monkeypatch.setattr(corpora, "dataset_path", lambda: tmp_path / "dataset.json")
    whole, subset = (
        token_cache.tokenized(corpora.locate([name], "dialogue", tmp_path), "dialogue", tokenizer, DataSpec())
        for name in ("chitchat", "chitchat_on_topic")
    )
    assert 0 < len(subset.lengths) < len(whole.lengths) == 100


def test_the_sample_is_large_enough_and_its_test_text_is_its_own(tmp_path):
    pairs, test = (corpora.locate(["sample"], kind, tmp_path).read().records for kind in ("transfer", "test"))
    assert len({s0 for s0, _ in pairs}) == len({s1 for _, s1 in pairs}) == len(pairs) >= 1000
    contexts = [{context for style, context, _ in test if style == wanted} for wanted in "01"]
    assert contexts[0] == contexts[1] and len(contexts[0]) >= 100
    dialogue = corpora.locate(["sample"], "dialogue", tmp_path).read().records
    validation = corpora.locate(["sample"], "test", tmp_path).read_validation().records
    parts = [{text.lower() for row in rows for text in row[-2:]} for rows in (pairs + dialogue, validation, test)]
    assert sum(map(len, parts)) == len(set().union(*parts)) and len(dialogue) > 700 and len(validation) >= 160
