"""Hands this CPU the choices that a card would get."""

from types import SimpleNamespace

import jax

from mpdl_jax.runtime import devices
from mpdl_jax.runtime.platform import choose_platform

CAPABILITIES = {"t4": "7.5", "h100": "9.0"}
_attention = jax.nn.dot_product_attention


def described(card):
    return SimpleNamespace(platform="gpu", compute_capability=CAPABILITIES[card])


def pretend(monkeypatch, card, spoil=lambda result: result):
    """Only cuDNN's kernel is replaced, by JAX's own. Returns the shapes that it is called with."""
    calls = []

    def kernel(queries, keys, values, *, mask, implementation):
        assert implementation == "cudnn" and queries.dtype.itemsize == 2 and queries.shape[1] % 2 == 0
        calls.append(queries.shape)
        return spoil(_attention(queries, keys, values, mask=mask, implementation="xla"))

    monkeypatch.setattr(devices, "choose_platform", lambda _, *asked: choose_platform(described(card), *asked))
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    return calls
