"""Modules as flat lists of arrays, for the calls of every step, and as arrays by name, for files.

JAX flattens an NNX module in Python on each call: 13 ms for DialoGPT-small's state, against 3 ms for its leaves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import jax
from flax import nnx

from mpdl_jax.runtime.devices import Tree

VARIABLE_FIELDS = ("value", "raw_value", "_raw_value")  # In several versions of Flax.


@dataclass(frozen=True, eq=False)
class Structure:
    """There is one for each kind of module, so JAX compares them by identity and not node by node."""

    treedef: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatModule:
    arrays: list[Any]
    structure: Structure = field(metadata={"static": True})


def flatten_modules(tree: Tree) -> Tree:
    """Its type is given as the same, since a `flat_jit` function takes either."""

    def flatten(node: Any) -> Any:
        if not isinstance(node, nnx.Module):
            return node
        arrays, treedef = jax.tree.flatten(node)
        return FlatModule(arrays, _structure(treedef))

    return jax.tree.map(flatten, tree, is_leaf=lambda node: isinstance(node, nnx.Module))


def restore_modules(tree: Tree) -> Tree:
    def restore(node: Any) -> Any:
        return node.structure.treedef.unflatten(node.arrays) if isinstance(node, FlatModule) else node

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, FlatModule))


def flat_jit(static_argnums: tuple[int, ...] = (0,), **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a method of a hashable object. It sees whole modules, while its caller holds flat ones."""

    def decorate(method: Callable[..., Any]) -> Any:
        @wraps(method)
        def flat(self: Any, *arguments: Any) -> Any:
            return flatten_modules(method(self, *restore_modules(arguments)))

        return jax.jit(flat, static_argnums=static_argnums, **options)

    return decorate


def named_arrays(tree: Any) -> dict[str, Any]:
    """Names such as `blocks.0.mlp_in.weight`, which do not depend on how Flax or a tower wraps a parameter."""
    names = {}
    for path, array in jax.tree.leaves_with_path(tree):
        parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        parts = parts[:-1] if parts[-1] in VARIABLE_FIELDS else parts
        names[".".join(part for part in parts if part != "backbone")] = array
    return names


_structure = cache(Structure)
