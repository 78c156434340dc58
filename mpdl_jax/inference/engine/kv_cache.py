"""Which slot of the KV cache holds which token. Sequences that begin alike share their slots."""

import itertools
from collections.abc import Hashable, Sequence


class KVSlots:
    """A slot that nobody uses keeps its token until it is needed, so a conversation's next turn finds its history."""

    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._unused = dict.fromkeys(range(count))  # The longest unused comes first.
        self._found: dict[Hashable, int] = {}
        self._keys: list[Hashable] = [None] * count
        # A key names the token before it by a number that is never used again, since that slot may be overwritten.
        self._serials, self._counter = [0] * count, itertools.count()

    @property
    def free(self) -> int:
        return len(self._unused)

    def share(self, own: list[int], tag: Hashable, tokens: Sequence[int]) -> None:
        """Extends `own`, a sequence's slots, as far as its `tokens` are in the cache."""
        while len(own) < len(tokens) and (slot := self._found.get(self._key(own, tag, tokens))) is not None:
            self._use(own, slot)

    def take(self, own: list[int], tag: Hashable, tokens: Sequence[int]) -> None:
        """Extends `own` by one slot, which the caller fills in this step."""
        key, slot = self._key(own, tag, tokens), next(iter(self._unused))
        self._found.pop(self._keys[slot], None)
        self._keys[slot], self._serials[slot] = None, next(self._counter)
        if key not in self._found:
            self._found[key], self._keys[slot] = slot, key
        self._use(own, slot)

    def release(self, own: list[int]) -> None:
        while own:  # From the end, so that a shared beginning is the last to be overwritten.
            slot = own.pop()
            self._users[slot] -= 1
            if not self._users[slot]:
                self._unused[slot] = None

    def _key(self, own: list[int], tag: Hashable, tokens: Sequence[int]) -> Hashable:
        return self._serials[own[-1]] if own else tag, tokens[len(own)]

    def _use(self, own: list[int], slot: int) -> None:
        self._unused.pop(slot, None)
        self._users[slot] += 1
        own.append(slot)
