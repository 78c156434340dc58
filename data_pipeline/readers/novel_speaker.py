"""One speaker of a novel -> their lines, or their replies beside what they answer."""

from collections.abc import Sequence
from itertools import accumulate

from data_pipeline.readers.attribution import attributed
from data_pipeline.readers.cast import Cast
from data_pipeline.readers.speech import SPEECH, Paragraph
from data_pipeline.records import Corpus

MOST_WORDS = 35  # Of each side of a pair, in whole sentences. A novel's speeches run to pages.
UNSURE = "sentence whose speaker is unsure"


def read_speaker(story: Sequence[Paragraph], corpus: Corpus) -> None:
    assert corpus.speaker
    cast, asked = Cast(story), corpus.speaker.name
    own, speeches = cast.find(asked) or asked, attributed(story, cast)
    corpus.layout = f"prose; the speech that its tags and turns give to {own}"
    for paragraph in story:
        for kind in (kind for kind, _ in paragraph.parts if kind != SPEECH):
            corpus.skip(kind, paragraph.where)
    for before, speech in zip([None, *speeches], speeches, strict=False):
        where, said, speaker = speech.paragraphs[0].where, speech.sentences, speech.speaker
        if not speaker:
            corpus.skip(UNSURE, where, len(said))
            continue
        corpus.speakers[speaker := asked if speaker == own else speaker] += len(said)
        if corpus.kind == "text":
            for text in said:
                corpus.add([text], where, speaker=speaker)
        elif not before or speech.turn != "at once" or before.speaker == speech.speaker:
            corpus.skip("sentence of a speech that answers none", where, len(said))
        else:
            context, reply = _first(before.sentences[::-1])[::-1], _first(said)
            corpus.add([" ".join(context), " ".join(reply)], where, speaker=speaker)
            if said[len(reply) :]:
                corpus.skip("further sentence of a long speech", where, len(said) - len(reply))


def _first(sentences: list[str]) -> list[str]:
    totals = accumulate(len(sentence.split()) for sentence in sentences)
    return sentences[: max(sum(total <= MOST_WORDS for total in totals), 1)]
