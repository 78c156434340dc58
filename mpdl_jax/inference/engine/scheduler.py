"""Continuous batching: each pass gives every running sample its next token, and others may join at any pass."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Self
from weakref import WeakSet

from mpdl_jax.decoding.loop import are_finite
from mpdl_jax.inference.engine.forward import Forward, Token
from mpdl_jax.inference.engine.kv_cache import KVSlots
from mpdl_jax.inference.engine.sample import Sample


class Scheduler:
    def __init__(self, forward: Forward) -> None:
        self.forward, self._slots = forward, KVSlots(forward.slots)
        self._waiting, self._running = deque[Sample](), list[Sample]()
        self._suspects = WeakSet[Sample]()  # They were running when a NaN appeared.
        self._arrived = threading.Event()

    def start(self) -> Self:
        """From now on a thread works on whatever is submitted."""
        threading.Thread(target=self._work, daemon=True).start()
        return self

    def run(self, samples: Iterable[Sample]) -> None:
        """In place of `start`: works in this thread until these have all ended."""
        self.submit(samples)
        while self._schedule():
            self._step()

    def submit(self, samples: Iterable[Sample]) -> None:
        """Each must fit into the cache by itself."""
        self._waiting.extend(samples)
        self._arrived.set()

    def _work(self) -> None:
        while True:
            self._arrived.clear()
            if not self._schedule():
                self._arrived.wait()
                continue
            try:
                self._step()
            except Exception as error:  # Or every later request would wait for ever.
                for sample in self._running:
                    sample.fail(error)
                self._running, self._slots = [], KVSlots(self.forward.slots)

    def _schedule(self) -> bool:
        """Returns whether there is work."""
        self._retire()
        self._make_room()
        self._admit()
        return bool(self._running)

    def _retire(self) -> None:
        for sample in [sample for sample in self._running if sample.ending or sample.cancelled or sample.failure]:
            self._slots.release(sample.slots)
            self._running.remove(sample)

    def _make_room(self) -> None:
        """The newest wait again. They keep their tokens, and read them anew later."""
        while sum(sample.unread for sample in self._running) > self._slots.free:
            self._slots.release((newest := self._running.pop()).slots)
            self._waiting.appendleft(newest)

    def _admit(self) -> None:
        """In order, and only with room for all to grow, so that few are ever put back."""
        while self._waiting and len(self._running) < self.forward.sequences:
            sample = self._waiting[0]
            if self._running and (sample in self._suspects or self._running[0] in self._suspects):
                break
            if not sample.cancelled:
                self._slots.share(sample.slots, sample.tag, (sample.prompt + sample.tokens)[:-1])
                if sum(one.slots_to_come for one in (sample, *self._running)) > self._slots.free:
                    return self._slots.release(sample.slots)
                self._running.append(sample)
            self._waiting.popleft()
        return None

    def _step(self) -> None:
        """Replies come first, and prompts fill the rest of the pass."""
        tokens, wanted = list[Token](), dict[int, Sample]()
        for sample in sorted(self._running, key=lambda sample: sample.unread > 1):
            ids = sample.prompt + sample.tokens
            self._slots.share(sample.slots, sample.tag, ids[:-1])  # The last must be read for its logits.
            while len(sample.slots) < len(ids) and len(tokens) < self.forward.most_tokens:
                self._slots.take(sample.slots, sample.tag, ids)
                tokens.append(Token(ids[len(sample.slots) - 1], sample.tag, sample.slots.copy()))
            if len(sample.slots) == len(ids):
                wanted[len(tokens) - 1] = sample
        logits = self.forward(tokens, list(wanted))
        if not are_finite(logits).all():
            return self._start_over()
        for sample, own in zip(wanted.values(), logits, strict=True):
            try:
                sample.accept(own)
            except ValueError as error:  # Its settings forbid every token.
                sample.fail(error)
        return None

    def _start_over(self) -> None:
        """A NaN in the cache spreads to every sequence. So all read their tokens again, alone, to find whose it is."""
        if self._running[0] in self._suspects:
            self._running[0].fail(FloatingPointError())
        else:
            self._suspects |= {*self._running}
            for sample in reversed(self._running):
                sample.slots.clear()
                self._waiting.appendleft(sample)
        self._running, self._slots = [], KVSlots(self.forward.slots)
        self.forward.forget()
