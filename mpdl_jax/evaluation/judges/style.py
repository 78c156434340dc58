"""Style classifiers that only judge. They share no trained weights with the discriminators."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from data_pipeline.storage import cache_folder, replacing
from data_pipeline.text import restore
from data_pipeline.tokenizer import Tokenizer

ByStyle = tuple[Sequence[str], Sequence[str]]
Classifier = Callable[[Sequence[str]], Bool[np.ndarray, " texts"]]  # True for S1.
RECIPE = 1  # Raise it when a judge's training changes, so that cached ones are trained again.


class JudgeCorpus(NamedTuple):
    train: ByStyle
    held_out: ByStyle


@dataclass(frozen=True)
class Judge:
    classify: Classifier
    about: dict[str, Any]
    _verdicts: dict[str, bool] = field(default_factory=dict)  # Baselines and positions repeat many texts.

    def says(self, style: int, texts: Sequence[str]) -> Bool[np.ndarray, " texts"]:
        """An empty text is in no style."""
        plain = [restore(text) for text in texts]
        if new := [text for text in dict.fromkeys(plain) if text not in self._verdicts]:
            self._verdicts.update(zip(new, self.classify(new).tolist(), strict=True))
        return np.array([bool(text) and self._verdicts[text] == style for text in plain], bool)


def examined(classify: Classifier, corpus: JudgeCorpus, **about: Any) -> Judge:
    judge = Judge(classify, about | {"trained_on": [len(texts) for texts in corpus.train]})
    if all(corpus.held_out):
        each = [100 * float(judge.says(style, texts).mean()) for style, texts in enumerate(corpus.held_out)]
        judge.about.update(
            accuracy=round(sum(each) / 2, 2), accuracy_s0=round(each[0], 2), accuracy_s1=round(each[1], 2)
        )
        judge.about["held_out"] = [len(texts) for texts in corpus.held_out]
    return judge


def cached(key: Sequence[Any], train: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    path = (
        cache_folder("judges") / f"{hashlib.sha256(json.dumps([RECIPE, *key]).encode()).hexdigest()[:32]}.safetensors"
    )
    try:
        return load_file(path)
    except (OSError, SafetensorError):
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in train().items()}
    with replacing(path) as scratch:
        save_file(tensors, scratch)
    return tensors


def at_most(texts: Sequence[str], count: int) -> list[str]:
    """Two sides of equal length keep the same rows, so pairs stay whole."""
    return [texts[row] for row in np.sort(np.random.default_rng(0).permutation(len(texts))[:count]).tolist()]


def svm_judge(corpus: JudgeCorpus, tokenizer: Tokenizer, embeddings: Float[np.ndarray, "vocabulary width"]) -> Judge:
    def features(texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        means = np.zeros((len(texts), embeddings.shape[1]), np.float32)
        for row, tokens in enumerate(tokenizer.encode(texts)):
            means[row] = embeddings[tokens].sum(0) / max(len(tokens), 1)
        return means

    def train() -> dict[str, np.ndarray]:
        from sklearn.svm import LinearSVC

        s0, s1 = corpus.train
        svm = LinearSVC(max_iter=10_000, class_weight="balanced", random_state=0)
        svm.fit(features([*s0, *s1]), [0] * len(s0) + [1] * len(s1))
        return {"weight": svm.coef_[0], "bias": svm.intercept_}

    fingerprint = hashlib.sha256(np.ascontiguousarray(embeddings)).hexdigest()  # type: ignore[arg-type]
    plane = cached(["svm", corpus.train, tokenizer.checksum, fingerprint], train)
    return examined(lambda texts: features(texts) @ plane["weight"] + plane["bias"] > 0, corpus)
