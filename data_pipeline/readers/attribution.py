"""Who speaks in a novel. Tags, the names around a speech and its words each give odds, and turn-taking joins them.

That is a hidden Markov chain whose state is the last two speakers. Its odds are set by hand.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from data_pipeline.readers.cast import Cast, Mention
from data_pipeline.readers.speech import NARRATION, SPEECH, TAG, Paragraph
from data_pipeline.text import words_of

SURE = 0.85
SCENE, CANDIDATES = 80, 11  # The most speeches that are weighed together, and the most people who may say them.
REACH = 8  # Paragraphs. A person's presence halves over so many.
# The chances that the last speaker goes on, and that the one before them answers.
TURNS = {"at once": (0.005, 0.95), "after narration": (0.3, 0.35), "later": (0.15, 0.15), "goes on": (0.75, 0.1)}
TAGGED = 0.6  # In place of that second chance, since a newcomer's speech gets a tag.
NAMED, RELATIVE, LEADS_IN, MEANT_BY_PRONOUN, JUST_TOLD_OF, ADDRESSED = 1e5, 50.0, 12.0, 5.0, 3.0, 6.0
LAST_NAMED, OTHER_GENDER, NAMES_THEMSELVES = 4.0, 0.003, 0.03
WORD_WEIGHT, WORD_PRIOR, MOST_BY_WORDS = 0.3, 3000, 4.0  # Of naive Bayes over the words of each one's sure speeches.
_GOES_ON = re.compile(r"\b(?:added|continued|resumed|went on|pursued)\b")


@dataclass
class Speech:
    paragraphs: list[Paragraph]
    place: int  # Among the book's paragraphs.
    turn: str  # A key of TURNS.
    odds: Counter[str] = field(default_factory=Counter)  # Their logarithms, by name.
    gender: str | None = None
    is_tagged: bool = False  # With more than a pronoun.
    is_shared: bool = False  # A second person may speak in it.
    addressed: set[str] = field(default_factory=set)
    speaker: str | None = None

    @property
    def sentences(self) -> list[str]:
        return [text for paragraph in self.paragraphs for text in paragraph.of(SPEECH)]


def attributed(story: Sequence[Paragraph], cast: Cast) -> list[Speech]:
    """A speech has a speaker only where that is sure."""
    speeches, presence = _evidence(story, cast)
    for _ in range(2):  # The first round shows which words each person uses.
        said = defaultdict[str | None, Counter[str]](Counter)
        for speech in speeches:
            said[speech.speaker].update(words_of(" ".join(speech.sentences)))
        everyone, totals = sum(said.values(), Counter[str]()), {name: own.total() for name, own in said.items()}
        vocabulary = _Vocabulary(said, totals, everyone, everyone.total())
        for scene in _scenes(speeches):
            _decide(scene, presence, cast, vocabulary)
    return speeches


def _evidence(story: Sequence[Paragraph], cast: Cast) -> tuple[list[Speech], list[Counter[str]]]:
    """The speeches, and for each paragraph how much it shows each person to be there."""
    speeches, presence = list[Speech](), [Counter[str]() for _ in story]
    topic = dict[str | None, str | None]()  # Whom the narration was last about, and whom "he" and "she" then mean.
    for place, paragraph in enumerate(story):
        topic = {} if paragraph.follows_a_heading else topic
        first = next((n for n, (kind, _) in enumerate(paragraph.parts) if kind == SPEECH), len(paragraph.parts))
        tags = [who for tag in paragraph.of(TAG) if (who := cast.speaker_of(tag))]
        _follow([text for _, text in paragraph.parts[:first]], cast, topic, presence[place])
        if not paragraph.of(SPEECH):
            continue
        gap = place - speeches[-1].place - len(speeches[-1].paragraphs) if speeches else 2
        if not gap and story[place - 1].is_left_open and not (first or paragraph.follows_a_heading):
            speeches[-1].paragraphs.append(paragraph)
        else:
            turn = (
                "later" if gap > 1 or paragraph.follows_a_heading else "after narration" if gap or first else "at once"
            )
            goes_on = turn == "after narration" and any(map(_GOES_ON.search, paragraph.of(TAG)))
            speeches.append(Speech([paragraph], place, "goes on" if goes_on else turn))
            leads_in = bool(first or (gap and place and story[place - 1].ends_open))
            speeches[-1].is_shared = bool(first and not tags and not topic.get(None))  # It may be a stranger's.
            _weigh_topic(speeches[-1], tags, topic if gap or first else {}, leads_in)
            if tags and tags[0].is_pronoun and (name := _last_named(presence, place, tags[0].gender, cast)):
                speeches[-1].odds[name] += np.log(LAST_NAMED)
        _weigh_own_words(speeches[-1], paragraph, tags, cast, presence[place])
        topic = {who.gender: who.name for who in tags if who.name}
        _follow(
            [text for kind, text in paragraph.parts[first:] if kind not in (SPEECH, TAG)], cast, topic, presence[place]
        )
    return speeches, presence


def _follow(sentences: Sequence[str], cast: Cast, topic: dict[str | None, str | None], there: Counter[str]) -> None:
    """A sentence is taken to be about the first person in it."""
    for sentence in sentences:
        topic[None] = None
        for number, who in enumerate(cast.mentions(sentence)):
            there[who.name or ""] += 0.1 if number else 0.4  # type: ignore[assignment]
            if not number:
                name = topic.get(who.gender) if who.is_pronoun and who.gender else who.name
                topic |= {who.gender: name, None: name}


def _last_named(presence: Sequence[Counter[str]], place: int, gender: str | None, cast: Cast) -> str | None:
    names = (name for there in presence[max(place - 2 * REACH, 0) : place + 1][::-1] for name, _ in there.most_common())
    return next((name for name in names if gender and cast.gender(name) == gender), None)


def _weigh_topic(speech: Speech, tags: list[Mention], topic: dict[str | None, str | None], leads_in: bool) -> None:
    if tags and not (tags[0].is_pronoun and tags[0].gender):
        return
    if tags:
        name, odds = topic.get(tags[0].gender), MEANT_BY_PRONOUN
    else:
        name, odds = topic.get(None), LEADS_IN if leads_in else JUST_TOLD_OF
    speech.odds[name or ""] += np.log(odds) * bool(name)


def _weigh_own_words(
    speech: Speech, paragraph: Paragraph, tags: list[Mention], cast: Cast, there: Counter[str]
) -> None:
    for who in tags:
        speech.gender = speech.gender or who.gender
        speech.is_tagged |= not who.is_pronoun
        if who.name:
            speech.odds[who.name] += np.log(NAMED if who.is_sure else RELATIVE)
            there[who.name] += 1
    for who in (who for tag in paragraph.of(TAG) for who in cast.mentions(tag) if who.name and who.is_sure):
        there[who.name or ""] += 0.3  # type: ignore[assignment]
    named = {who.name for who in tags if who.name and who.is_sure}
    acting = (
        next(cast.mentions(text), None)
        for (before, _), (kind, text), (following, _) in zip(
            paragraph.parts, paragraph.parts[1:], paragraph.parts[2:], strict=False
        )
        if kind == NARRATION and before != NARRATION and following == SPEECH
    )
    speech.is_shared |= (
        bool(named) and len(named | {who.name for who in acting if who and who.name and not who.start}) > 1
    )
    spoken_of = set()
    for text in paragraph.of(SPEECH):
        for who in (who for who in cast.mentions(text) if who.name and who.is_sure and not who.is_pronoun):
            spoken_of.add(name := who.name or "")
            if re.search(r"(?:^|[,!] |\b[Dd]ear(?:est)? )$", text[: who.start]) and text[who.end :][:1] in ",.!?;":
                speech.addressed.add(name)
                there[name] += 0.7  # type: ignore[assignment]
    for name in spoken_of:
        speech.odds[name] += np.log(NAMES_THEMSELVES)


def _scenes(speeches: Sequence[Speech]) -> Iterator[list[Speech]]:
    scene: list[Speech] = []
    for speech in speeches:
        if len(scene) >= SCENE or (speech.turn == "later" and len(scene) >= SCENE / 4):
            yield scene
            scene = []
        scene.append(speech)
    yield from filter(None, [scene])


@dataclass(frozen=True)
class _Vocabulary:
    said: dict[str | None, Counter[str]]
    totals: dict[str | None, int]
    everyone: Counter[str]
    total: int

    def log_odds(self, speech: Speech, names: Sequence[str]) -> Float[np.ndarray, " names"]:
        """The speech itself is left out of its speaker's counts."""
        own = Counter(words_of(" ".join(speech.sentences)))
        words = [word for word in own if self.everyone[word] > own[word]]
        usual, odds = np.array([self.everyone[word] - own[word] for word in words]) / self.total, []
        for name in names:
            is_own, said = name == speech.speaker, self.said.get(name, Counter())
            counts = np.array([said[word] - is_own * own[word] for word in words])
            shares = (counts + WORD_PRIOR * usual) / (self.totals.get(name, 0) - is_own * own.total() + WORD_PRIOR)
            odds.append(WORD_WEIGHT * np.log(shares / usual).sum())
        return np.clip(odds, -MOST_BY_WORDS, MOST_BY_WORDS)


def _decide(scene: list[Speech], presence: Sequence[Counter[str]], cast: Cast, vocabulary: _Vocabulary) -> None:
    """The last of the candidates is anybody else."""
    places = np.arange(max(scene[0].place - 2 * REACH, 0), min(scene[-1].place + 2 * REACH, len(presence)))
    there = sum((presence[place] for place in places.tolist()), Counter[str]())
    tagged = [name for speech in scene for name, odds in speech.odds.items() if odds > np.log(RELATIVE) + 1]
    names = [*dict.fromkeys([*filter(None, (*tagged, *(name for name, _ in there.most_common(CANDIDATES))))]), ""]
    shown = np.array([[presence[place][name] for name in names] for place in places.tolist()])
    steps = []
    for before, speech in zip([None, *scene], scene, strict=False):
        prior = (1 / (1 + (abs(places - speech.place) / REACH) ** 2) @ shown + 0.02) ** 1.5
        opens_a_chapter = speech.paragraphs[0].follows_a_heading
        prior[-1] = (1 if opens_a_chapter else 0.1 if speech.is_tagged else 0.01) * prior.sum() + 0.05
        odds = np.exp(np.array([speech.odds[name] for name in names]) + vocabulary.log_odds(speech, names))
        if speech.gender:
            odds *= [{None: 0.5, speech.gender: 1}.get(cast.gender(name), OTHER_GENDER) for name in names]
        if before and speech.turn == "at once":
            odds *= [ADDRESSED if name in before.addressed else 1 for name in names]
        answers = np.array(
            [ADDRESSED if name in speech.addressed and speech.turn == "at once" else 1 for name in names]
        )
        same, back = TURNS[speech.turn if before else "later"]
        steps.append(
            _transitions(prior, same, min(back, TAGGED) if speech.is_tagged else back) * answers[:, None] * odds
        )
    for speech, chances in zip(scene, _posteriors(steps), strict=True):
        may_be_a_letter = len(speech.paragraphs) > 1 and not any(paragraph.of(TAG) for paragraph in speech.paragraphs)
        speech.speaker = (
            (names[chances.argmax()] or None)
            if chances.max() >= SURE and not (may_be_a_letter or speech.is_shared)
            else None
        )


def _transitions(prior: Float[np.ndarray, " k"], same: float, back: float) -> Float[np.ndarray, "before last next"]:
    """The chances of the next speaker, given the last and the one who spoke before the last."""
    eye = np.eye(len(prior))
    others = prior * (1 - eye)
    others /= np.maximum(others.sum(1, keepdims=True), 1e-9)
    answers = np.where(eye[:, :, None], others, eye[:, None])
    return same * eye + back * answers + (1 - same - back) * others


def _posteriors(steps: list[Float[np.ndarray, "before last next"]]) -> list[Float[np.ndarray, " k"]]:
    """By the forward-backward algorithm. Where a speaker goes on, the one before them stays who it was."""
    eye = np.eye(len(steps[0]))
    forward, backward, found = [np.ones_like(eye)], np.ones_like(eye), []
    for step in steps:
        joint = forward[-1][:, :, None] * step
        forward.append((state := joint.sum(0) * (1 - eye) + (joint * eye).sum(2)) / state.sum())
    for step, state in zip(steps[::-1], forward[:0:-1], strict=True):
        found.append((chances := (state * backward).sum(0)) / chances.sum())
        backward = (step * (1 - eye) * backward).sum(2) + (step * eye).sum(2) * backward
        backward /= backward.sum()
    return found[::-1]
