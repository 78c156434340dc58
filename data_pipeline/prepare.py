"""A data spec -> the corpora of a run."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int, UInt64

from data_pipeline.batches import randomness
from data_pipeline.corpora import (
    RewriteCases,
    Source,
    describe_missing,
    locate,
    locate_in,
    locate_replies,
    read_styled,
    sources_of,
    speaker_files,
)
from data_pipeline.errors import UserError
from data_pipeline.files import open_file
from data_pipeline.phrases import set_phrases, with_phrases
from data_pipeline.prepared import Corpora, CorpusStatistics, History, Overlap, PreparedData, Sentences, TestRow
from data_pipeline.records import Corpus, Kind
from data_pipeline.selection import clarity
from data_pipeline.spec import DataSpec, Readings
from data_pipeline.styled_dialogue import styled_pairs, transfer_pairs_in
from data_pipeline.token_cache import SHOWN_RECORDS, Tokenized, fingerprint, records_checksum, tokenized
from data_pipeline.tokenizer import Tokenizer

ROLES = {"dialogue": "dialogue", "transfer": "transfer", "text": "style_text", "test": "test"}
TELLING_WORDS = 5  # Shorter texts recur by chance.
HISTORY_PROBES, LEAST_HISTORY_SHARE = 1000, 0.25
MOST_MADE_PAIRS = 20_000
FEW_REPLIES = 30
RowNumbers = Int[np.ndarray, " rows"]


def find_sources(spec: DataSpec, data_dir: Path) -> dict[Kind, Source]:
    """Quick, apart from downloads, so that a missing file is reported before anything slow starts."""
    if not spec.dialogue or not spec.has_style:
        raise UserError("A run needs dialogue and text in the target style. Name a preset, or give --style-text FILE.")
    if missing := describe_missing(spec, data_dir):
        raise UserError(f"{missing}\nPut them there, or name their folder with --data-dir.")
    sources = {kind: locate_in(spec, kind, data_dir) for kind in sources_of(spec)}
    styled = [locate(spec.styled_dialogue, "dialogue", data_dir)] if spec.styled_dialogue else []
    for path in (path for source in (*sources.values(), *styled) for path in source.files):
        open_file(path).close()
    return sources


def prepare(
    spec: DataSpec, tokenizer: Tokenizer, data_dir: Path, seed: int, taught: Path | None = None
) -> PreparedData:
    """`taught` is the file that the run's teacher wrote."""
    if spec.history and tokenizer.template.between_turns is None:
        raise UserError("This base has no template for earlier turns. Choose a chat model, or set data.history=0.")
    sources = find_sources(spec, data_dir)
    data = _prepare(sources, spec, tokenizer, seed)
    if spec.speaker and speaker_files(spec) != spec.styled_dialogue:
        data = _with_replies(data, locate_replies(spec, data_dir), spec, tokenizer)
    if spec.makes_pairs:
        data = _with_made_pairs(data, sources["text"], spec, tokenizer, seed)
    if spec.styled_dialogue:
        data = _with_styled(data, "styled", spec.styled_dialogue, spec, tokenizer, data_dir)
    if taught:
        screened = spec.model_copy(update={"private": "keep", "speaker": None, "reading": Readings()})
        data = _with_styled(data, "teacher", [str(taught)], screened, tokenizer, data_dir)
    if spec.history:
        rows = randomness(0, "history").permutation(len(data.train.contexts))[:HISTORY_PROBES]
        whole = data.train.conversations(rows, tokenizer, spec)
        share = np.mean([len(source) for source in whole] > data.train.contexts.lengths[rows])
        if share < LEAST_HISTORY_SHARE:
            data.warnings.append(
                f"Only {share:.0%} of the contexts get earlier turns. They must be in one conversation of the "
                f"dialogue corpus, and fit into data.max_tokens ({spec.max_tokens}) with the context and the template."
            )
    return data


def prepare_transfer(spec: DataSpec, tokenizer: Tokenizer, data_dir: Path) -> PreparedData:
    """The transfer corpus alone, which is all that judges need."""
    return _prepare({"transfer": locate_in(spec, "transfer", data_dir)}, spec, tokenizer, 0)


def checksums_of_tests(spec: DataSpec, data_dir: Path) -> dict[str, str | None]:
    """Of what scoring would read now: the test file, and the transfer corpus's test split if it has one."""
    cases = locate_in(spec, "transfer", data_dir).read_rewrite_test() if spec.transfer else ([], [])
    test = records_checksum(locate_in(spec, "test", data_dir).read()) if spec.test else None
    return {"test_checksum": test, "rewrite_test_checksum": cases_checksum(cases)}


def cases_checksum(cases: RewriteCases) -> str | None:
    return hashlib.sha256(json.dumps(cases).encode()).hexdigest() if any(cases) else None


def _prepare(sources: dict[Kind, Source], spec: DataSpec, tokenizer: Tokenizer, seed: int) -> PreparedData:
    parts: dict[Kind, Tokenized] = {
        kind: tokenized(source, kind, tokenizer, spec) for kind, source in sources.items() if kind != "test"
    }
    held_out = {kind: np.flatnonzero(part.held_out) for kind, part in parts.items()}
    training = {kind: np.flatnonzero(~part.held_out) for kind, part in parts.items()}
    whole = _corpora(parts, training)
    sizes: dict[Kind, int | None] = {"dialogue": spec.dialogue_size, "transfer": spec.transfer_size}
    for kind, size in sizes.items():
        if size is not None:
            training[kind] = _subset(training.get(kind, np.empty(0, int)), size, seed, kind)
    read = dict(training)  # Pairs that are not chosen next still give style text.
    left_out = {kind: part.about["left_out"] for kind, part in parts.items()}
    if spec.clearest_pairs and (extra := len(training.get("transfer", ())) - spec.clearest_pairs) > 0:
        pairs = _corpora(parts, training)
        order = np.argsort(-clarity(pairs.transfer_s0, pairs.transfer_s1), kind="stable")
        training["transfer"] = np.sort(training["transfer"][order[:-extra]])
        left_out["transfer"] = left_out["transfer"] | {"not among the clearest pairs": extra}

    statistics = [
        CorpusStatistics(
            ROLES[kind],
            sources[kind].name,
            len(training[kind]),
            len(held_out[kind]),
            part.about["mean_words"],
            left_out[kind],
            part.about["layout"],
            part.about["samples"],
            part.about["contacts"],
        )
        for kind, part in parts.items()
    ]
    checksums = {ROLES[kind]: part.about["checksum"] for kind, part in parts.items()}
    test, validation_rows = list[TestRow](), list[TestRow]()
    if "test" in sources:
        corpus = sources["test"].read()
        test = _test_rows(corpus)
        if read_validation := sources["test"].read_validation:
            validation_rows = _test_rows(read_validation())
        words = np.mean([len(text.split()) for row in test for text in row[1:]])
        about = float(words), dict(corpus.left_out), corpus.layout, corpus.samples(SHOWN_RECORDS)
        statistics.append(CorpusStatistics("test", sources["test"].name, len(test), 0, *about))
        checksums["test"] = records_checksum(corpus)

    # A smaller transfer corpus leaves the style text whole, as in the paper's Table 9.
    train = replace(_corpora(parts, training), style_text=whole.style_text)
    rewrite_test = sources["transfer"].read_rewrite_test() if "transfer" in sources else ([], [])
    validation = _corpora(parts, held_out)
    data = PreparedData(train, validation, whole, test, rewrite_test, statistics, checksums, [], validation_rows)
    for kind, part in parts.items():
        data = _with_overlaps(data, ROLES[kind], part.fingerprints[read[kind]])
    return data


def _with_replies(data: PreparedData, source: Source, spec: DataSpec, tokenizer: Tokenizer) -> PreparedData:
    """A speaker may have no reply that can be used, as in a table of speeches. Their lines still give the style."""
    try:
        data, pairs = _training_pairs(data, "speaker_replies", source, spec, tokenizer)
    except UserError as error:
        return replace(data, warnings=[*data.warnings, f"No reply of {spec.speaker} is trained on. {error}"])
    if spec.version > 1 and 0 < len(held_out := _holding(pairs[1], data.validation.style_text)) < len(pairs[1]):
        rest = np.setdiff1d(np.arange(len(pairs[1])), held_out)
        apart, pairs = ((pairs[0].subset(rows), pairs[1].subset(rows)) for rows in (held_out, rest))
        counted = data.statistics[-1]._replace(train_rows=len(rest), validation_rows=len(held_out))
        validation = replace(data.validation, styled_pairs=apart)
        data = replace(data, validation=validation, statistics=[*data.statistics[:-1], counted])
    if (count := len(pairs[0])) < FEW_REPLIES:
        data.warnings.append(f"{spec.speaker} has only {count} replies to train on, so the model may just repeat them.")
    return replace(data, train=replace(data.train, styled_pairs=pairs))


def _holding(replies: Sentences, lines: Sentences) -> RowNumbers:
    """The replies that are one of the lines, or that have a long one in them."""
    wanted = set(lines.texts())
    long = [line for line in wanted if len(line.split()) >= TELLING_WORDS]
    return np.flatnonzero([reply in wanted or any(line in reply for line in long) for reply in replies.texts()])


def _with_made_pairs(data: PreparedData, text: Source, spec: DataSpec, tokenizer: Tokenizer, seed: int) -> PreparedData:
    """Only for training: judges that learned from them would look for the set phrases alone."""
    contexts, replies = (side.texts(MOST_MADE_PAIRS) for side in (data.train.contexts, data.train.replies))
    styled = list(with_phrases(replies, set_phrases(text), randomness(seed, "set phrases")))

    def source(kind: Kind, firsts: list[str]) -> Source:
        corpus = Corpus(kind, text.name, layout="the dialogue's replies, with the style text's set phrases put in")
        for pair in zip(firsts, styled, strict=True):
            corpus.add(pair, "")
        return Source(text.name, [], lambda: corpus)

    data, (s0, s1) = _training_pairs(data, "transfer", source("transfer", replies), spec, tokenizer)
    pairs = data.train.styled_pairs
    if not pairs:  # A speaker's real replies are better.
        data, pairs = _training_pairs(data, "made_replies", source("dialogue", contexts), spec, tokenizer)
    return replace(data, train=replace(data.train, transfer_s0=s0, transfer_s1=s1, styled_pairs=pairs))


def _with_styled(
    data: PreparedData, role: str, names: Sequence[str], spec: DataSpec, tokenizer: Tokenizer, data_dir: Path
) -> PreparedData:
    """Only for training, since the judges must learn the style from real text."""
    corpus, train = read_styled(names, spec, data_dir), data.train
    new = styled_pairs(corpus, f"{role}_replies", tokenizer, spec.max_tokens)
    old = train.styled_pairs or (Sentences.of([]),) * 2
    contexts, replies = (Sentences.of(side.every() + more.every()) for side, more in zip(old, new[:2], strict=True))
    weights = np.append(np.ones(len(old[0])) if train.styled_weights is None else train.styled_weights, new.weights)
    train = replace(train, styled_pairs=(contexts, replies), styled_weights=weights)
    checksums = data.checksums | {new.statistics.role: new.checksum}
    data = replace(data, statistics=[*data.statistics, new.statistics], checksums=checksums)
    data = _with_overlaps(
        data, new.statistics.role, np.array([list(map(fingerprint, record)) for record in corpus.records], np.uint64)
    )
    if not len(train.transfer_s0) and (source := transfer_pairs_in(names, spec, data_dir)):
        data, (s0, s1) = _training_pairs(data, f"{role}_pairs", source, spec, tokenizer, "transfer")
        train = replace(train, transfer_s0=s0, transfer_s1=s1)
    return replace(data, train=train)


def _training_pairs(
    data: PreparedData, role: str, source: Source, spec: DataSpec, tokenizer: Tokenizer, kind: Kind = "dialogue"
) -> tuple[PreparedData, tuple[Sentences, Sentences]]:
    """The two sides of a corpus of which nothing is held out, and `data` with its statistics and checksum."""
    part = tokenized(source, kind, tokenizer, spec.model_copy(update={"validation_size": 0}))
    about = [part.about[key] for key in ("mean_words", "left_out", "layout", "samples", "contacts")]
    statistics = [*data.statistics, CorpusStatistics(role, source.name, len(part.lengths), 0, *about)]
    checksums = data.checksums | {role: part.about["checksum"]}
    if source.own:  # Made pairs have the dialogue's texts, which are counted already.
        data = _with_overlaps(data, role, part.fingerprints)
    return replace(data, statistics=statistics, checksums=checksums), (part.side(0), part.side(1))


def _test_rows(corpus: Corpus) -> list[TestRow]:
    return [TestRow(int(style), context, reply) for style, context, reply in corpus.records]


def _corpora(parts: dict[Kind, Tokenized], rows: dict[Kind, RowNumbers]) -> Corpora:
    def side(kind: Kind, number: int) -> Sentences:
        return parts[kind].side(number).subset(rows[kind]) if kind in parts else Sentences.of([])

    style_text = side("text", 0) if "text" in parts else side("transfer", 1)
    dialogue, pairs = ([side(kind, number) for number in (0, 1)] for kind in ("dialogue", "transfer"))
    talk = parts.get("dialogue")
    history = talk and History(talk.side(0), talk.follows, rows["dialogue"])
    return Corpora(dialogue[0], dialogue[1], pairs[0], pairs[1], style_text, history)


def _subset(rows: RowNumbers, size: int, seed: int, kind: Kind) -> RowNumbers:
    """Under one seed, a smaller subset is part of every larger one."""
    if size > len(rows):
        raise UserError(
            f"data.{kind}_size is {size}, but the {kind} corpus has {len(rows)} training rows. "
            + ("Lower it." if len(rows) else "Leave it out.")
            + (" Or take a larger corpus, such as --dialogue chitchat." if kind == "dialogue" else "")
        )
    return np.sort(randomness(seed, f"{kind} subset").permutation(rows)[:size])


def _with_overlaps(data: PreparedData, role: str, trained: UInt64[np.ndarray, "rows sides"]) -> PreparedData:
    tests = {
        "test": {text for row in data.test for text in row[1:]},
        "rewriting test": {
            text for side in data.rewrite_test for case in side for text in (case.source, *case.references)
        },
    }
    for name, every in tests.items():
        texts = sorted(text for text in every if len(text.split()) >= TELLING_WORDS)
        if texts and (found := _are_among(np.array(list(map(fingerprint, texts)), np.uint64), trained)).any():
            overlap = Overlap(role, name, int(found.sum()), len(texts))
            warning = f"{overlap} One is: {texts[found.argmax()]}"
            data = replace(data, overlaps=[*data.overlaps, overlap], warnings=[*data.warnings, warning])
    return data


def _are_among(few: UInt64[np.ndarray, " few"], many: UInt64[np.ndarray, "rows sides"]) -> Bool[np.ndarray, " few"]:
    """`np.isin` hashes all of `many`, which takes fifty times as long as sorting it."""
    ordered = np.sort(many, axis=None)
    return ordered.searchsorted(few, "right") > ordered.searchsorted(few, "left")
