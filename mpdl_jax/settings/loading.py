"""Presets, YAML files and dotted overrides -> a checked config, and back to YAML."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.storage import local_path
from mpdl_jax.settings.config import Config
from mpdl_jax.settings.schedule import SCHEDULE, is_too_short_to_keep_base, scaled_schedule
from mpdl_jax.settings.variants import variant_settings

PRESETS = Path(__file__).with_name("presets")
MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 16
Flat = dict[str, Any]  # Values by dotted key.
CONFIG = "config.yaml"  # In a run folder.
SOURCES = ("data.dialogue", "data.transfer", "data.style_text", "data.test")
# From model.init_from.
INHERITED = ("model.base", "model.form", "model.adapter_rank", "model.keep_base", "model.system_prompt")
# Sections in which a run must tell the given from the defaults.
MARKED = ("machine", "method", "training", "model", "data", "evaluation")
# A frozen base cannot learn to live with dropout, and small adapters need none.
ADAPTER_DEFAULTS = {"model.dropout": 0.0, "model.attention_dropout": 0.0}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("[!_]*.yaml"))


def load_config(source: str | Path, overrides: Mapping[str, Any] | None = None, variants: Sequence[str] = ()) -> Config:
    """`source` is a preset's name or a YAML file. `overrides` are by dotted key, as for `--set`.

    Overrides beat the variants, which beat the source. The schedule follows `training.steps` among the overrides,
    except where they or a YAML file give it.
    """
    written, typed = _read_source(source), flatten(overrides or {})
    if typed.get("model.adapter_rank") == 0:  # Whole towers leave no base to keep.
        written.pop("model.keep_base", None)
    inherited = _inherited(with_overrides(Config(), written | typed), variants)
    # A run's own config.yaml says what it inherited, so only a newly typed init_from outranks the source.
    settings = written | inherited if "model.init_from" in typed else inherited | written
    plain = with_overrides(Config(), settings | typed)
    for name in variants:
        settings |= variant_settings(name, plain)
    given = [*typed, *(() if _preset(source) else settings)]  # A resumed run keeps its own where a preset differs.
    if plain.training.steps != (untyped := with_overrides(plain, _length(settings))).training.steps:
        settings |= {k: v for k, v in scaled_schedule(untyped, plain.training.steps).items() if k not in given}
    if "model.keep_base" in {key for name in variants for key in variant_settings(name, plain)}:
        given.append("model.keep_base")
    elif "model.keep_base" not in given and not inherited:  # By the plain run, so that its variants agree with it.
        schedule = {key: value for key, value in (settings | typed).items() if key in SCHEDULE}
        settings["model.keep_base"] = plain.model.keep_base and not is_too_short_to_keep_base(
            with_overrides(plain, schedule)
        )
    defaults = ADAPTER_DEFAULTS if plain.model.adapter_rank else {}
    config = with_overrides(Config(), defaults | settings | typed | {"name": _name(plain, variants)})
    return _marking_given(config, given)


def _length(settings: Flat) -> Flat:
    defaults = flatten(Config().model_dump())
    return {key: settings.get(key, defaults[key]) for key in ("training.steps", *SCHEDULE)}


def _preset(source: str | Path) -> Path | None:
    return path if Path(source).name == source and (path := PRESETS / f"{source}.yaml").is_file() else None


def _read_source(source: str | Path) -> Flat:
    path = Path(source)
    if preset := _preset(source):
        own = read_settings(preset)
        return (_read_source(own.pop("extends")) if "extends" in own else {}) | {"name": source} | own
    if not path.suffix and not path.is_file():
        raise UserError(
            f"There is no preset {source!r}.{_suggest(str(source), preset_names())} Presets: "
            f"{', '.join(preset_names())}."
        )
    settings = read_settings(path)
    if path.name == CONFIG and path.with_name("run.json").is_file():
        settings = _without_the_recipes_lengths(settings)
    out = Path(str(settings.get("machine.out") or ""))
    if out.is_absolute() or ".." in out.parts or str(out).startswith("~"):
        raise UserError(f"{path}: a config file may not point machine.out outside the working folder. Use --out.")
    with_overrides(Config(), settings, f"{path}: ")  # So that a mistake in the file is reported with its name.
    return settings


def _inherited(config: Config, variants: Sequence[str]) -> Flat:
    """A resumed run has these settings itself, so the run that it started from may be gone."""
    if not config.model.init_from:
        return {}
    folders = (Path(config.model.init_from).expanduser(), out_path(config.machine.out, _name(config, variants)))
    return next((inherited_settings(read_config(f / CONFIG)) for f in folders if (f / CONFIG).is_file()), {})


def _name(config: Config, variants: Sequence[str]) -> str:
    return "-".join([config.name, *variants])


def out_path(out: str | None, name: str) -> Path:
    return local_path(out or f"runs/{name}", "--out")


def inherited_settings(config: Config) -> Flat:
    return {key: value for key, value in flatten(config.model_dump()).items() if key in INHERITED}


def read_config(path: Path) -> Config:
    """A stored config, as it is."""
    return with_overrides(Config(), as_stored(read_settings(path)), f"{path}: ")


def as_stored(settings: Flat) -> Flat:
    """A run from before format 3 keeps the rows that it trained on, and the length at which it was scored."""
    if "data.private" in settings:
        return with_relevance(settings)
    length = settings.get("data.max_tokens", Config().data.max_tokens)
    earlier = {"data.private": "keep", "data.version": 1, "evaluation.max_tokens": length}
    return earlier | with_relevance(_without_the_recipes_lengths(settings))


def with_relevance(settings: Flat) -> Flat:
    """A run that is older than the relevance judge, and that spared itself one BERT, is spared this one too."""
    return {"evaluation.relevance": settings.get("evaluation.bert", True)} | settings


def _without_the_recipes_lengths(settings: Flat) -> Flat:
    """Format 2's chat recipes ended a reply at its first full stop after ten tokens."""
    keys = ("generation.reply.min_tokens", "generation.reply.soft_max_tokens")
    is_recipes = "data.private" not in settings and [settings.get(key) for key in keys] == [5, 10]
    return settings | dict(zip(keys, (1, 0), strict=True)) if is_recipes else settings


def read_settings(path: Path) -> Flat:
    if path.is_file() and path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than {MAX_YAML_BYTES // 2**20} MiB, so it is no config.")
    settings = _parse_yaml(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` settings, as a run's config.yaml does.")
    return flatten(settings)


def parse_assignments(assignments: Iterable[str]) -> Flat:
    """What `--set` was given."""
    settings: Flat = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set needs KEY=VALUE, such as training.steps=100, not {assignment!r}.")
        is_text = key.strip() == "model.system_prompt" and value != "null"  # YAML would cut it at ` #` or `: `.
        settings = merged(settings, flatten({key.strip(): value if is_text else _parse_yaml(value, f"--set {key}")}))
    return settings


def merged(first: Flat, second: Flat) -> Flat:
    """For settings of equal rank, of which neither may beat the other."""

    def listed(value: Any) -> list[str]:
        values = value if isinstance(value, list | tuple) else [value]
        return [str(float(one)) if isinstance(one, int | float) else str(one) for one in values]

    for key in first.keys() & second.keys():
        if listed(first[key]) != listed(second[key]):
            raise UserError(f"{key} is given twice, as {first[key]!r} and as {second[key]!r}. Give only one of them.")
    return first | second


def with_overrides(config: Config, overrides: Mapping[str, Any], where: str = "") -> Config:
    flat = flatten(config.model_dump())
    for key in overrides:
        if key not in flat:
            inside = [known for known in flat if known.startswith(f"{key}.")]
            hint = f" It is a section; set a key in it, such as {inside[0]}." if inside else _suggest(key, flat)
            raise UserError(f"{where}There is no setting {key[:100]!r}.{hint}")
    nested: dict[str, Any] = {}
    for key, value in (flat | dict(overrides)).items():
        *sections, last = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    try:
        checked = Config.model_validate(nested)
    except ValidationError as error:
        problems = [
            f"{where}{'.'.join(map(str, e['loc']))}: {e['msg']}, not {str(e['input'])[:60]!r}."
            if e["loc"]
            else f"{where}{e['msg']}."
            for e in error.errors()[:3]
        ]
        raise UserError("\n".join(problems).replace("Value error, ", "")) from None
    return _marking_given(checked, [*overrides, *given_keys(config)])


def given_keys(config: Config) -> list[str]:
    return [f"{section}.{key}" for section in MARKED for key in getattr(config, section).model_fields_set]


def _marking_given(config: Config, keys: Sequence[str]) -> Config:
    sections = {}
    for name in MARKED:
        section, given = getattr(config, name), {key.split(".")[1] for key in keys if key.startswith(f"{name}.")}
        sections[name] = section.model_construct(given, **dict(section))
    return config.model_copy(update=sections)


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> Flat:
    flat: Flat = {}
    for key, value in nested.items():
        flat = merged(flat, flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat


def to_yaml(config: Config) -> str:
    """Without `machine.out`, so that a run folder can be moved."""
    return yaml.safe_dump(
        config.model_dump(mode="json", exclude={"machine": {"out"}}), sort_keys=False, allow_unicode=True
    )


def _parse_yaml(text: str, name: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if isinstance(event, yaml.AliasEvent) or depth > MAX_YAML_DEPTH:  # Either can blow up a small file.
                raise UserError(f"{name}: YAML aliases and deep nesting are not supported. Write the values out.")
        _refuse_repeated_keys(yaml.compose(text, yaml.SafeLoader), name)
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        raise UserError(f"{where}: not valid YAML ({getattr(error, 'problem', None) or error}).") from error


def _refuse_repeated_keys(node: yaml.Node | None, name: str) -> None:
    """The library would keep the last, and so lose all of a section that is written twice."""
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if (word := str(key.value)) in seen:
            raise UserError(f"{name}, line {key.start_mark.line + 1}: {word[:100]} is given twice. Join the two.")
        seen.add(word)
        _refuse_repeated_keys(value, name)


def _suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if name.endswith(f".{word}")] or difflib.get_close_matches(word[:100], known, 1)
    return f" Did you mean {close[0]}?" if close else ""
