"""One file for each family of models. A subclass of `Architecture` in this folder registers itself."""

import importlib
import pkgutil
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from data_pipeline.errors import UserError
from mpdl_jax.models.architecture import FAMILIES, Architecture

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def parse_architecture(config: Mapping[str, Any], where: str | Path) -> Architecture:
    """Keys that are left out take transformers' defaults. `where` names the config in errors."""
    advice = f"Give --base-model a model of one of these types: {', '.join(FAMILIES)}."
    if "model_type" not in config and not {"n_embd", "n_head", "n_layer"} <= config.keys():
        raise UserError(f"{where} has no model_type. {advice}")
    kind = config.get("model_type", "gpt2")  # The original DialoGPT configs are older than that key.
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(f"{where} describes a {reprlib.repr(kind)} model, which is not supported. {advice}")
    family = FAMILIES[kind]
    for key, allowed in (family.implemented | {"quantization_config": (None,)}).items():
        if key in config and config[key] not in allowed:
            raise UserError(f"{where} sets {key} to {reprlib.repr(config[key])}, which is not implemented. {advice}")
    try:
        return family.model_validate({**config, "model_type": kind})
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["loc"] and first["type"] != "missing":
            problem += f", not {reprlib.repr(first['input'])}"
        key = ".".join(map(str, first["loc"]))
        raise UserError(
            f"{where}: {key and f'{key}: '}{problem}. Copy it again, or use another --base-model."
        ) from None
