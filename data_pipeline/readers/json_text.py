"""JSON and JSON Lines -> values, with errors that name the line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from data_pipeline import limits
from data_pipeline.errors import UserError
from data_pipeline.files import split_lines


def parse_json(text: str, name: str, line: int = 1) -> Any:
    too_deep = UserError(f"{name}, line {line}: JSON nested more than {limits.MAX_JSON_DEPTH} deep. Flatten it.")
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}, line {line + error.lineno - 1}: not valid JSON ({error.msg}). Fix or remove it."
        ) from error
    except ValueError as error:
        raise UserError(f"{name}, line {line}: a number has too many digits. Put it in quotes.") from error
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [child for children in nested for child in children]):
            return value
    raise too_deep


def json_lines(text: str, name: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(split_lines(text), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, name, number)


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*[{\["])', text[:1000]))


def is_json_lines(text: str, suffix: str) -> bool:
    first, _, rest = text.strip().partition("\n")
    if not rest:
        return suffix != ".json" and not first.startswith("[{")
    try:
        json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
