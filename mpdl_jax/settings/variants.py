"""The paper's variants and baselines, each a few settings of the one training step."""

from collections.abc import Iterable

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.loading import Flat, with_overrides


def variant_settings(config: Config) -> dict[str, Flat]:
    unweighted = {"method.use_dx": False, "method.use_dy": False}
    return {
        "no-dx": {"method.use_dx": False},
        "no-dy": {"method.use_dy": False},
        "pred": {"method.discriminator_pretrain_steps": config.training.steps},  # The paper: 8,000 and 8,000.
        "transformer2": {"method.discriminator": "transformer2"},
        "transformer8": {"method.discriminator": "transformer8"},
        "unpaired": {"method.transfer": "unpaired"},
        "routed": {"model.form": "routed"},
        "pipeline": {"method.dual": "none"},
        "s2s-bt": {"method.dual": "none", "method.transfer": "unpaired"},
        "srjt": {"model.form": "routed", "method.transfer": "none", "method.dual": "inverse", "method.dual_weight": 0.5}
        | unweighted,
    }


def with_variants(config: Config, names: Iterable[str]) -> Config:
    known = variant_settings(config)
    for name in names:
        if name not in known:
            raise UserError(f"There is no variant {name!r}. Choose from: {', '.join(known)}.")
        config = with_overrides(config, known[name] | {"name": f"{config.name}-{name}"})
    return config
