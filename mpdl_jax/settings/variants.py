"""The paper's variants and baselines, each a few settings of the one training step."""

from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config

# Each of these variants switches off one of our additions to the paper's training.
WITHOUT_ADDITIONS: dict[str, dict[str, Any]] = {
    "no-teacher": {"teacher.name": "none", "teacher.model": None},
    "no-choice": {"teacher.choose": False},
    "no-keep-base": {"model.keep_base": False},
    "no-clearest-pairs": {"data.clearest_pairs": None},
    "no-real-replies": {"method.real_replies": False},
    "no-dy-on-pairs": {"method.dy_on_pairs": False},
    "no-context-weight": {"method.pseudo_context_weight": 1.0},
}


def variant_settings(name: str, config: Config) -> dict[str, Any]:
    unweighted = {"method.use_dx": False, "method.use_dy": False}
    unpaired = {"method.transfer": "unpaired"} | ({"data.phrase_pairs": False} if config.data.phrase_pairs else {})
    known: dict[str, dict[str, Any]] = {
        "no-dx": {"method.use_dx": False},
        "no-dy": {"method.use_dy": False},
        "pred": {"method.discriminator_pretrain_steps": config.training.steps},  # The paper: 8,000 and 8,000.
        "transformer2": {"method.discriminator": "transformer2"},
        "transformer8": {"method.discriminator": "transformer8"},
        "unpaired": unpaired,
        "routed": {"model.form": "routed"},
        "no-dual": {"method.freeze_steps": config.training.steps},
        "pipeline": {"method.dual": "none"},
        "s2s-bt": {"method.dual": "none"} | unpaired,
        "srjt": {"model.form": "routed", "method.transfer": "none", "method.dual": "inverse", "method.dual_weight": 0.5}
        | unweighted,
        **WITHOUT_ADDITIONS,
    }
    if name not in known:
        raise UserError(f"There is no variant {name!r}. Choose from: {', '.join(known)}.")
    return known[name]
