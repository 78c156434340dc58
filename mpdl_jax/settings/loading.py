"""Settings by dotted key: from YAML and `--set`, into a checked config, and back to YAML."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import yaml
from pydantic import HttpUrl, ValidationError

from data_pipeline.buckets import folder_for
from data_pipeline.errors import UserError
from data_pipeline.files import read_text
from data_pipeline.in_memory import kept_in
from data_pipeline.spec import STYLE_SOURCES
from mpdl_jax.settings.config import Config, is_address

MAX_YAML_BYTES = 2**20
MAX_YAML_DEPTH = 16
Flat = dict[str, Any]  # Values by dotted key.
CONFIG = "config.yaml"  # In a run folder.
SOURCES = ("data.dialogue", "data.transfer", "data.style_text", "data.styled_dialogue", "data.test")
# From model.init_from.
INHERITED = ("model.base", "model.form", "model.adapter_rank", "model.keep_base", "model.system_prompt")
# Sections in which a run must tell the given from the defaults.
MARKED = ("machine", "method", "training", "model", "data", "teacher", "evaluation")
_TEXTS = ("model.system_prompt", "teacher.persona")  # YAML would cut them at ` #` or `: `.
_FOLLOWING = ("model.dropout", "model.attention_dropout")  # Their defaults depend on other settings.


def out_path(out: str | None, name: str) -> Path:
    return folder_for(out or f"runs/{name}", "--out")


def inherited_settings(config: Config) -> Flat:
    """The persona comes apart from the system prompt, so that another can take its place."""
    found = {key: value for key, value in flatten(config.model_dump()).items() if key in INHERITED}
    if (persona := config.teacher.persona) and (prompt := config.model.system_prompt):
        found |= {"model.system_prompt": prompt.removesuffix(f"\n{persona}"), "teacher.persona": persona}
    return found


def read_settings(path: Path) -> Flat:
    if path.is_file() and path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is larger than {MAX_YAML_BYTES // 2**20} MiB, so it is no config.")
    settings = _parse_yaml(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold `key: value` settings, as a run's config.yaml does.")
    flat = flatten(settings)
    return flat | with_corpora(flat, partial(kept_in, path.parent))


def with_corpora(settings: Flat, change: Callable[[str], Any]) -> Flat:
    """Those of `settings` that name corpora, with `change` made to each name."""

    def changed(section: Any, keys: Sequence[str]) -> Flat:
        return {key: list(map(change, section[key])) for key in keys if isinstance(section.get(key), list | tuple)}

    found, more = changed(settings, SOURCES), settings.get("data.more_styles")
    if isinstance(more, list | tuple) and all(isinstance(style, dict) for style in more):
        found["data.more_styles"] = [style | changed(style, STYLE_SOURCES) for style in more]
    return found


def corpus_names(config: Config) -> list[str]:
    names: list[str] = []
    with_corpora(flatten(config.model_dump()), names.append)
    return names


def parse_assignments(assignments: Iterable[str]) -> Flat:
    """What `--set` was given."""
    settings: Flat = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set needs KEY=VALUE, such as training.steps=100, not {assignment!r}.")
        is_text = key.strip() in _TEXTS and value != "null"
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


def with_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    return marking_given(from_flat(flatten(config.model_dump()) | dict(overrides)), [*overrides, *given_keys(config)])


def from_flat(settings: Flat, where: str = "", draft: bool = False) -> Config:
    """The settings over the defaults. Of a `draft`, each value is checked, but not yet how they go together."""
    flat = flatten(Config().model_dump())
    check_address(str(settings.get("teacher.name")), where)
    for key in settings:
        if key not in flat and not re.fullmatch(r"own\.\w+", key):
            inside = [known for known in flat if known.startswith(f"{key}.")]
            hint = f" It is a section; set a key in it, such as {inside[0]}." if inside else suggest(key, flat)
            raise UserError(f"{where}There is no setting {key[:100]!r}.{hint}")
    nested: dict[str, Any] = {}
    for key, value in ({key: flat[key] for key in flat if key not in _FOLLOWING} | settings).items():
        *sections, last = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    try:
        checked = Config.model_validate(nested, context="draft" if draft else None)
    except ValidationError as error:
        problems = [
            f"{where}{'.'.join(map(str, e['loc']))}: {e['msg']}, not {str(e['input'])[:60]!r}."
            if e["loc"]
            else f"{where}{e['msg']}."
            for e in error.errors()[:3]
            if e["type"] != "default_factory_not_called"
        ]
        raise UserError("\n".join(problems).replace("Value error, ", "")) from None
    return marking_given(checked, list(settings))


def check_address(name: str, where: str = "", role: str = "teacher") -> None:
    """Apart from the other settings, whose errors show the value."""
    if re.match(r"\w+:[^/]*@", name) or (is_address(name) and {*"@?#"} & {*name}):
        raise UserError(f"{where}An address is stored, so it may hold no login or query. Use MPDL_{role.upper()}_KEY.")
    try:
        if is_address(name):
            HttpUrl(name)
    except ValidationError:
        raise UserError(f"{where}{name[:100]!r} is no address. Write one as http://localhost:11434/v1.") from None


def given_keys(config: Config) -> list[str]:
    return [f"{section}.{key}" for section in MARKED for key in getattr(config, section).model_fields_set]


def marking_given(config: Config, keys: Sequence[str]) -> Config:
    sections = {}
    for name in MARKED:
        section, given = getattr(config, name), {key.split(".")[1] for key in keys if key.startswith(f"{name}.")}
        sections[name] = section.model_construct(given, **dict(section))
    return config.model_copy(update=sections)


def flatten(nested: Mapping[Any, Any], prefix: str = "", whole: Sequence[str] = ()) -> Flat:
    """The values of the keys in `whole` are not taken apart."""
    flat: Flat = {}
    for key, value in nested.items():
        is_section = isinstance(value, dict) and f"{prefix}{key}" not in whole
        flat = merged(flat, flatten(value, f"{prefix}{key}.", whole) if is_section else {f"{prefix}{key}": value})
    return flat


def to_yaml(config: Config) -> str:
    """Without `machine.out`, so that a run folder can be moved."""
    settings = config.model_dump(mode="json", exclude={"machine": {"out"}})
    return yaml.safe_dump(
        {key: value for key, value in settings.items() if value != {}}, sort_keys=False, allow_unicode=True
    )


def _parse_yaml(text: str, name: str) -> Any:
    return deepcopy(_checked_yaml(text, name))


@lru_cache(64)  # A sweep reads each run's config many times.
def _checked_yaml(text: str, name: str) -> Any:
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


def suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = [name for name in known if name.endswith(f".{word}")] or difflib.get_close_matches(word[:100], known, 1)
    return f" Did you mean {close[0]}?" if close else ""
