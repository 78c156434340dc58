"""The people of a novel: who is named in its tags, under which names, and whether as he or she. It knows English."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from data_pipeline.readers.speech import SPEECH, TAG, VERBS, Paragraph

_TITLES = {
    "he": "Mr|Sir|Lord|Colonel|Col|Captain|Capt|Major|General|Squire|Master|Uncle|Father|Monsieur|King|Prince|Count",
    "she": "Mrs|Miss|Ms|Lady|Madame|Madam|Aunt|Mother|Queen|Princess|Countess",
}
_KIN = {"he": "father|husband|uncle|brother|son", "she": "mother|wife|aunt|ladyship|lady|sister|daughter|niece"}
_TITLE = rf"(?:{_TITLES['he']}|{_TITLES['she']}|Dr|Doctor|Professor|Rev|Inspector)\b\.?"
_WORD = r"[A-ZÀ-Þ][a-zß-ÿ]+(?:[-’']?[A-Z][a-z]+)?"
_NAME = rf"(?:{_TITLE} )?{_WORD}(?: (?:de |van |von )?(?!{_TITLE}){_WORD}){{0,2}}"
_RELATIVE = rf"(?i:his|her|their|my) (?P<kin>{_KIN['he']}|{_KIN['she']})"
_EPITHET = r"(?:(?:poor|old|young|little|blind) )?"
_OTHER = rf"(?i:the|his|her|an?) {_EPITHET}[a-z][a-z-]*"
_WHO = rf"(?:{_RELATIVE}|(?P<pronoun>[Ss]?[Hh]e|I)|(?P<other>{_OTHER})|{_EPITHET}(?P<name>{_NAME}))\b"
_VERB = rf"(?:{VERBS}|told|rejoined|resumed|began|thought|interrupted|interposed|retorted|sighed|urged|pursued|went on)"
_AFTER_VERB = re.compile(rf"\W*(?:\w+ly )?{_VERB} {_WHO}(?!['’]s)")
_BEFORE_VERB = re.compile(rf"(?<![\w'’]){_WHO} (?:\w+ly |then |now |thus )?{_VERB}\b")
_MENTION = re.compile(rf"\b(?:{_RELATIVE}|(?P<pronoun>[Ss]?[Hh]e|I)|(?P<name>{_NAME}))\b(?P<owns>['’]s)?")
_POSSESSIVE = re.compile(r"\b(?:(he|his|himself)|she|her|herself)\b", re.IGNORECASE)
_SHORT = {"doctor": "dr", "captain": "capt", "colonel": "col"}
_VAGUE = {"the former", "the latter", "the other", "the first", "the second", "the voice"}
_WIVES = {"mother": "Mrs", "wife": "Mrs", "aunt": "Mrs|Aunt", "ladyship": "Lady"}
_HUSBANDS = {"father": "mother", "husband": "wife", "uncle": "aunt"}


class Mention(NamedTuple):
    name: str | None  # As the cast has it.
    gender: str | None = None
    is_sure: bool = True  # False where "her mother" is taken for the one who is usually meant.
    is_pronoun: bool = False
    start: int = 0
    end: int = 0


class Cast:
    """Each person is known by the name that the tags most often give."""

    def __init__(self, story: Sequence[Paragraph]) -> None:
        texts = [part for paragraph in story for part in paragraph.parts]
        told = [text for kind, text in texts if kind != SPEECH]
        lower = Counter(word for _, text in texts for word in re.findall(r"\b[a-z]+", text))
        named = Counter(found["name"] for _, text in texts for found in _MENTION.finditer(text) if found["name"])
        tags = Counter(found["name"] for kind, text in texts if kind == TAG and (found := _who_says(text)))
        acting = Counter(  # As in: Orla shrugged. "No."
            found["name"]
            for paragraph in story
            for (kind, text), (following, _) in pairwise(paragraph.parts)
            if kind != following == SPEECH and (found := _MENTION.match(text)) and found["name"]
        )
        tags.update(name for name, count in acting.items() if count > 1 or _title(_plain(name)))
        speakers = [name for name, _ in tags.most_common() if name and lower[name.lower()] <= named[name]]
        self._names = _aliases(speakers, [name for name, _ in named.most_common()])
        self._genders, self._kin = dict[str, str](), dict[str, str]()
        self._learn_genders(told)
        self._learn_kin(told)

    def find(self, name: str) -> str | None:
        """Also by a part of the name, or with more of it, if only one person fits."""
        if (words := _plain(name)) in self._names:
            return self._names[words]
        fitting = {own for alias, own in self._names.items() if words and _may_be_one(words, alias)}
        return fitting.pop() if len(fitting) == 1 else None

    def gender(self, name: str) -> str | None:
        return self._genders.get(name)

    def speaker_of(self, tag: str) -> Mention | None:
        found = _who_says(tag)
        if found and (other := (found["other"] or "").lower()):
            return Mention(other if other.startswith("the ") and other not in _VAGUE else None)
        return found and self._mention(found)

    def mentions(self, text: str) -> Iterator[Mention]:
        """Of people, other than as owners."""
        for found in _MENTION.finditer(text):
            if not found["owns"] and ((mention := self._mention(found)).name or mention.gender):
                yield mention

    def _mention(self, found: re.Match[str]) -> Mention:
        if pronoun := (found["pronoun"] or "").lower():
            return Mention(
                "I" if pronoun == "i" else None, None if pronoun == "i" else pronoun, True, True, *found.span()
            )
        if kin := found["kin"]:
            gender = "he" if kin in _KIN["he"].split("|") else "she"
            return Mention(self._kin.get(kin), gender, False, False, *found.span())
        words = _plain(found["name"])
        name = self._names.get(words) or (None if _title(words) else self._names.get(words[1:]))  # As in "But Jane".
        return Mention(name, self._genders.get(name or "") or _titled(words), True, False, *found.span())

    def _learn_genders(self, told: Sequence[str]) -> None:
        votes = defaultdict[str, Counter[str]](Counter)
        for text in told:
            names = [mention for mention in self.mentions(text) if not mention.is_pronoun]
            if names and names[0].name and (pronoun := _POSSESSIVE.search(text, names[0].end)):
                votes[names[0].name]["he" if pronoun[1] else "she"] += not names[1:] or pronoun.start() < names[1].start
        for alias, name in self._names.items():
            votes[name][_titled(alias) or ""] += 1000 * bool(_titled(alias))
        self._genders = {
            name: own.most_common(1)[0][0] for name, own in votes.items() if max(own.values()) > 0.6 * own.total()
        }

    def _learn_kin(self, told: Sequence[str]) -> None:
        """ "Her mother" is the Mrs. who has most often just been named, and "her father" the Mr. of that name."""
        votes, last = defaultdict[str, Counter[str]](Counter), dict[str, str]()
        for found in (found for text in told for found in _MENTION.finditer(text)):
            if found["kin"] in last:
                votes[found["kin"]][last[found["kin"]]] += 1
            elif found["name"] and (name := self._mention(found).name):
                last |= {kin: name for kin, titles in _WIVES.items() if re.match(rf"(?:{titles})\b", name)}
        for kin in _WIVES:
            del votes[kin][self._kin.get("mother") if kin == "aunt" else None]
            if votes[kin] and max(votes[kin].values()) > 0.4 * votes[kin].total():
                self._kin[kin] = votes[kin].most_common(1)[0][0]
        for man, woman in _HUSBANDS.items():
            if woman in self._kin and (name := self._names.get(("mr", *_plain(self._kin[woman])[1:]))):
                self._kin[man] = name


Words = tuple[str, ...]


def _who_says(tag: str) -> re.Match[str] | None:
    """In a long sentence that leads up to a speech, it is the last who says something."""
    return _AFTER_VERB.match(tag) or next(reversed([*_BEFORE_VERB.finditer(tag)]), None)


def _aliases(speakers: Sequence[str], named: Sequence[str]) -> dict[Words, str]:
    """Mr. Finch is Finch, and Orla Finch is Orla. Tobin Finch is Finch too, unless a woman has that surname."""
    shared = {words[-1] for words in map(_plain, named) if _titled(words) == "she"}
    names, by_word, tagged = dict[Words, str](), defaultdict[str, list[Words]](list), set(speakers)
    for name in dict.fromkeys((*speakers, *named)):
        words = _plain(name)
        others = {other for word in words for other in by_word[word] if _may_be_one(words, other, shared)}
        found = sorted({names[other] for other in others}, key=speakers.index)
        if len(found) == 2 and len(words) > 1 and not _title(words) and words[-1] not in shared:
            names = {alias: found[0] if own == found[1] else own for alias, own in names.items()}
            found.pop()
        if len(found) == 1 or name in tagged:
            names.setdefault(words, found[0] if len(found) == 1 else name)
        for word in words if name in tagged else ():
            by_word[word].append(words)
    return names


def _may_be_one(first: Words, second: Words, shared: set[str] | None = None) -> bool:
    titles = _title(first), _title(second)
    short, long = sorted((first[bool(titles[0]) :], second[bool(titles[1]) :]), key=len)
    if all(titles):
        return titles[0] == titles[1] and short == long[: len(short)]
    if "she" in (_titled(first), _titled(second)):  # A surname alone is a man's, and a first name is hers.
        return short != long and short == long[: len(short)] and len(first if titles[0] else second) > 2
    is_surname = short == long[-len(short) :] and (short == long or short[-1] not in (shared or ()))
    return is_surname or (short == long[: len(short)] and not any(titles))


def _plain(name: str) -> Words:
    return tuple(_SHORT.get(word, word) for word in name.replace(".", " ").casefold().split())


def _title(words: Words) -> str:
    return words[0] if words[1:] and re.fullmatch(_TITLE, words[0].title()) else ""


def _titled(words: Words) -> str | None:
    return next((gender for gender, titles in _TITLES.items() if _title(words).title() in titles.split("|")), None)
