"""What a base model's own card says of its licence."""

from contextlib import suppress

import yaml

from data_pipeline.errors import UserError
from mpdl_jax.models.pretrained.folder import CARD
from mpdl_jax.models.pretrained.locate import complete_cache, locate_config
from mpdl_jax.terminal import warn


def licence_of(name: str) -> str | None:
    from huggingface_hub import metadata_load

    stated = {}
    with suppress(UserError, OSError, ValueError, yaml.YAMLError):  # A run that trained every weight needs no base.
        if not locate_config(name).with_name(CARD).is_file():
            complete_cache(name)
        stated = metadata_load(locate_config(name).with_name(CARD)) or {}
    if not (licence := stated.get("license_name") or stated.get("license")):
        warn(f"No card of {name} that names a licence was found. Look its terms up before you share the export.")
        return None
    return ", ".join(map(str, licence)) if isinstance(licence, list) else str(licence)
