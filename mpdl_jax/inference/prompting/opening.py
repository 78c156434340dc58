"""From a hub name, a folder or an address to a chat model that can be asked."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager

import jax

from data_pipeline.errors import UserError
from data_pipeline.storage import cache_folder
from mpdl_jax.inference.prompting.journal import Journal
from mpdl_jax.inference.prompting.local import LocalModel
from mpdl_jax.inference.prompting.requests import ChatModel
from mpdl_jax.models.pretrained import load_architecture, load_base_model, load_tokenizer, locate_model
from mpdl_jax.runs.lock import in_turn
from mpdl_jax.runs.placement import DoesNotFit, place
from mpdl_jax.runtime.devices import Devices
from mpdl_jax.runtime.process import use_compilation_cache
from mpdl_jax.settings.config import Machine, is_address
from mpdl_jax.settings.loading import check_address, from_flat
from mpdl_jax.terminal import err, printable


def open_chat_model(role: str, name: str, model: str | None, machine: Machine, bits: int = 16) -> ChatModel:
    """`role` names its option and its key. One that cannot be had, or does not fit, is refused before the download."""
    check_address(name, role=role)
    if is_address(name):
        from mpdl_jax.inference.prompting.remote import RemoteModel

        return RemoteModel(name, model, role)
    if model:
        raise UserError(f"--{role}-model names a model at an address. Give that address as --{role}.")
    locate_model(name, weights=False, option=f"--{role}")
    if (sizes := load_architecture(name)).model_type == "gpt2" or not load_tokenizer(name).template.between_turns:
        raise UserError(f"{name} is no chat model. Give a chat model as --{role}.")
    frozen = from_flat({"model.base": name, "model.adapter_rank": 1, "model.weight_bits": bits})
    found = Devices.of(jax.local_devices(), machine.compute_type).with_plain_attention()
    try:
        placement = place(frozen.model_copy(update={"machine": machine}), sizes, found, None, training=False)
    except DoesNotFit as error:
        raise DoesNotFit(f"{str(error).partition(' Use ')[0]} Give a smaller --{role}, or an address.") from error
    locate_model(name, option=f"--{role}")
    use_compilation_cache()
    return LocalModel(name, placement)


@contextmanager
def asking(role: str, name: str, model: str | None, sent: str) -> Iterator[Journal]:
    """With its answers kept in the cache, so that nothing is asked twice. `sent` is what an address will get."""
    with closing(open_chat_model(role, name, model, Machine())) as opened:
        if is_address(name):
            err.print(printable(f"This sends {sent} to {name}."), style="yellow")
        identity = f"{name} {model}" if is_address(name) else load_base_model(name).checksum
        (folder := cache_folder("answers")).chmod(0o700)
        path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.jsonl"
        with in_turn(path.with_suffix(".lock")):
            yield Journal(path, opened, identity)
