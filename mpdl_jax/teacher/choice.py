"""Which of a message's candidate replies is kept: the one with most style that makes sense and wears nothing out."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from data_pipeline.text import runs_of, words_of
from mpdl_jax.teacher.asides import asides_of, without_asides

Text = dict[str, Any]  # A line of teacher.jsonl.
LEAST_SENSE = (0.1, 0.95)  # The upper one holds unless the teacher doubts nearly everything.
FAINTEST_SHARE = 0.25  # Of the candidates, by D_ỹ. Its scale differs from style to style.
# Of the kept replies that may have one opening, aside or phrase. A student exaggerates it.
MOST_SHARE, LEAST_CAP = 0.06, 3


class Chooser:
    def __init__(self, style: Callable[[Sequence[str]], list[float]], sense: Callable[[Sequence[Text]], list[float]]):
        self._style, self._sense, self._used, self._kept = style, sense, Counter[tuple[str, ...]](), 0

    def choose(self, groups: Sequence[Sequence[Text]]) -> None:
        """Gives every text of each group a `why`, or else `kept` and a `weight`. Sense costs most, so it comes last."""
        usable = [text for group in groups for text in group if "why" not in text]
        if not usable:
            return
        for text, style in zip(usable, self._style([text["reply"] for text in usable]), strict=True):
            text["style"] = style
        least, usual = np.quantile([text["style"] for text in usable], (FAINTEST_SHARE, 0.5))
        for text in usable:
            if text["style"] < least and "earlier" not in text:
                text["why"] = "too little style"
        waiting = [sorted(group, key=lambda text: -text.get("style", 0)) for group in groups]
        while best := list(filter(None, map(self._best_left, waiting))):
            alone = [text for text in best if "earlier" not in text]  # A conversation was checked for its fact.
            for text, sense in zip(alone, self._sense(alone), strict=True):
                text["sense"] = sense
            checked = [text["sense"] for text in usable if "sense" in text]
            enough = np.clip(np.quantile(checked or [1], 0.6), *LEAST_SENSE)
            for text in best:
                if text.get("sense", 1) < enough:
                    text["why"] = "makes no sense"
                elif not self._is_worn(text):
                    weight = text.get("sense", 1) * min(max(text["style"] / max(usual, 1e-4), 0.5), 1)
                    text |= {"kept": True, "weight": round(float(weight), 3)}
                    self._used.update(_phrases(text["reply"]))
                    self._kept += 1
        for text in usable:
            text |= {} if text["kept"] or "why" in text else {"why": "another candidate is better"}

    def _best_left(self, group: Sequence[Text]) -> Text | None:
        left = () if any(text["kept"] for text in group) else group
        return next((text for text in left if "why" not in text and not self._is_worn(text)), None)

    def _is_worn(self, text: Text) -> bool:
        """An aside that is worn out is struck out first, which saves most such replies."""
        cap = max(LEAST_CAP, MOST_SHARE * self._kept)
        if (shorter := without_asides(text["reply"], lambda word: self._used[word,] >= cap)) != text["reply"]:
            text |= {"reply": shorter, "written": text.get("written", text["reply"])}
        if any(self._used[phrase] >= cap for phrase in _phrases(text["reply"])):
            text["why"] = "repeats an opening or a phrase"
        return "why" in text


def take_first(groups: Sequence[Sequence[Text]]) -> None:
    """Without a choice."""
    for usable in ([text for text in group if "why" not in text] for group in groups):
        for number, text in enumerate(usable):
            text |= {"why": "not the first candidate"} if number else {"kept": True, "weight": 1.0}


def _phrases(reply: str) -> set[tuple[str, ...]]:
    opening = words_of(reply.partition(",")[0])[:2]
    return {("", *opening), *runs_of([reply], 3), *zip(asides_of(reply))}
