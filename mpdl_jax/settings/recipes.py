"""The one order in which settings apply: defaults, a preset, a YAML file, variants, and what was typed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from data_pipeline.errors import UserError
from mpdl_jax.settings.config import Config, samples
from mpdl_jax.settings.loading import Flat, flatten, from_flat, marking_given, read_settings, suggest, with_overrides
from mpdl_jax.settings.schedule import is_too_short_to_keep_base, scaled_schedule, scaled_teacher
from mpdl_jax.settings.variants import variant_settings

PRESETS = Path(__file__).with_name("presets")
CHARACTER = "character"
# Says whether a named fact holds, such as `cpu`, for the settings that the user gave. This layer can look at nothing.
Facts = Callable[[str, Config], bool]


@dataclass(frozen=True)
class Recipe:
    preset: str | None = None
    written: Flat = field(default_factory=dict)  # The settings of a user's own YAML files.

    @property
    def depends_on_the_machine(self) -> bool:
        extended = self.preset and read_settings(PRESETS / f"{self.preset}.yaml").get("extends")
        return CHARACTER in (self.preset, extended)

    def name(self, typed: Flat, variants: Sequence[str] = ()) -> str:
        given = self.written | typed
        own = self.preset
        if self.preset == CHARACTER:
            data = from_flat(given, draft=True).data
            own = (
                "+".join([data.styles[1] if "data.styles" in given else data.own_name, *data.target_names[1:3]])
                if data.more_styles
                else data.own_name
            )
        return "-".join([str(given.get("name") or own or Config().name), *variants])


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_recipe(source: str | Path, extended_by: Sequence[Path] = ()) -> Recipe:
    """`source` is a preset's name or a YAML file, whose key `extends` may name another."""
    if source in preset_names():
        return Recipe(str(source))
    path = Path(extended_by[-1].parent if extended_by else "", source)
    if not path.suffix and not path.is_file():
        names = preset_names()
        raise UserError(f"There is no preset {source!r}.{suggest(str(source), names)} Presets: {', '.join(names)}.")
    if path.resolve() in map(Path.resolve, extended_by):
        raise UserError(f"{path} extends itself. Let it extend a preset.")
    settings = read_settings(path)
    if "extend" in settings:
        raise UserError(f"{path}: there is no key `extend`. Write `extends`.")
    base = read_recipe(str(settings.pop("extends")), (*extended_by, path)) if "extends" in settings else Recipe()
    out = Path(str(settings.get("machine.out") or ""))
    if out.is_absolute() or ".." in out.parts or str(out).startswith("~") or ":" in str(out):
        raise UserError(f"{path}: a config file may not point machine.out outside the working folder. Use --out.")
    from_flat(settings, f"{path}: ", draft=True)  # So that a mistake in the file is reported with its name.
    return replace(base, written=base.written | settings)


def merge(
    recipe: Recipe, typed: Flat, variants: Sequence[str], facts: Facts, inherited: Flat, stored: Config | None = None
) -> Config:
    """`inherited` comes from model.init_from. A `stored` run's config replaces the preset and the variants."""
    given, name = recipe.written | typed, recipe.name(typed, variants)
    variants = () if stored else variants
    asked = from_flat(recipe.written | _of_variants(variants, Config()) | typed, draft=True)
    preset = flatten(stored.model_dump()) if stored else _preset_settings(recipe.preset, asked, facts)
    # A run's own config.yaml says what it inherited, so only a newly typed init_from outranks the file.
    files = recipe.written | inherited if "model.init_from" in typed else inherited | recipe.written
    # A file's steps scale the schedule of a preset that it extends, as typed steps do.
    length = {"training.steps": preset.get("training.steps", Config().training.steps)} if recipe.preset else {}
    if recipe.preset == CHARACTER and not stored:  # Each style gets as many steps as it would alone.
        preset = preset | {"training.steps": length["training.steps"] * len(asked.data.target_names)}
    untyped, plain = (from_flat(preset | files | more, draft=True) for more in (length, typed))

    # What follows from other settings. A run that has begun keeps its schedule when it is made longer.
    steps, following = plain.training.steps, Flat()
    if steps < untyped.training.steps or (steps > untyped.training.steps and not stored):
        following = {key: value for key, value in scaled_schedule(untyped, steps).items() if key not in given}
    if not plain.model.adapter_rank or (
        not stored and is_too_short_to_keep_base(from_flat(preset | files | following | typed, draft=True))
    ):
        following["model.keep_base"] = False
    if steps and not stored and untyped.training.steps:
        following |= {key: value for key, value in scaled_teacher(untyped, steps).items() if key not in given}
    changed = _of_variants(variants, plain)
    config = from_flat(preset | following | files | changed | typed | {"name": name})
    return marking_given(config if stored else with_persona(config), [*given, *changed.keys() & {"model.keep_base"}])


def with_persona(config: Config) -> Config:
    """A chat base reads it at every turn. Any other knows it only through its teacher's replies."""
    persona, prompt = config.teacher.persona, config.model.system_prompt
    if persona and prompt is None and not config.has_teacher:
        raise UserError("--persona needs a chat base with a system prompt, or a teacher. Give one, or leave it out.")
    is_new = persona and prompt is not None and persona not in prompt
    return with_overrides(config, {"model.system_prompt": f"{prompt}\n{persona}"}) if is_new else config


def _of_variants(variants: Sequence[str], config: Config) -> Flat:
    return {key: value for name in variants for key, value in variant_settings(name, config).items()}


def _preset_settings(preset: str | None, asked: Config, facts: Facts) -> Flat:
    @cache
    def holds(condition: str) -> bool:
        if condition.startswith("not "):
            return not holds(condition.removeprefix("not "))
        return samples(asked.generation.reply) if condition == "sampling" else facts(condition, asked)

    settings = _named_after_its_text(asked, holds) if preset == CHARACTER else {}
    own = read_settings(PRESETS / f"{preset}.yaml") if preset else {}
    extended = read_settings(PRESETS / f"{own.pop('extends')}.yaml") if "extends" in own else {}
    for key, value in (*extended.items(), *own.items()):
        conditions, key = key.split(".", 2)[1:] if key.startswith("when.") else ("", key)
        if not conditions or all(map(holds, conditions.split(" and "))):
            settings[key] = value
    return settings


def _named_after_its_text(asked: Config, holds: Callable[[str], bool]) -> Flat:
    """The style's name goes into all that is shared, so a chat's file or speaker does not give it."""
    data = asked.data
    if not data.has_style:
        presets = ", ".join(name for name in preset_names() if name != CHARACTER)
        raise UserError(f"Give your own text with --style-text FILE, or name a config file or a preset ({presets}).")
    if "styles" in data.model_fields_set or data.own_name in ("s0", "everyday") or holds("from_a_chat"):
        return {}
    return {"data.styles": ["everyday", data.own_name]}
