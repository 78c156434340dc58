"""A model's answers, saved as they come, so that nothing is asked twice."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.storage import explaining_failure
from mpdl_jax.inference.prompting.requests import Answer, ChatModel, Request


class Journal:
    """Each line of its file is one lot of answers, by the hash of the model's name and the request."""

    def __init__(self, path: Path, model: ChatModel, name: str) -> None:
        self._path, self._model, self._name, self._answers = path, model, name, dict[str, Answer]()
        whole = path.read_bytes().rpartition(b"\n")[0] if path.is_file() else b""
        for number, line in enumerate(whole.splitlines(), 1):
            try:
                self._answers |= {key: Answer(*answer) for key, answer in json.loads(line).items()}
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: damaged. Remove that line.") from error
        if path.is_file():
            os.truncate(path, len(whole) + bool(whole))  # A kill may have cut the last line.

    def ask(self, requests: Sequence[Request], progress: Callable[[int], object] = lambda _: None) -> list[Answer]:
        """`progress` gets the number of requests that are answered."""
        keys = [hashlib.sha256(json.dumps([self._name, request]).encode()).hexdigest()[:24] for request in requests]
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self._answers}
        new_keys = list(new)
        for lot in filter(None, self._model.answer(list(new.values())) if new else ()):
            answers = {new_keys[place]: answer for place, answer in lot.items()}
            with explaining_failure(self._path), self._path.open("a", encoding="utf-8") as file:
                print(json.dumps(answers), file=file, flush=True)
                os.fsync(file.fileno())
            self._answers |= answers
            progress(sum(key in self._answers for key in keys))
        return [self._answers[key] for key in keys]
