"""Which named column or key holds which field."""

import re
from collections.abc import Sequence

from data_pipeline.records import FIELDS, Corpus

# Best first: in a table with `context` and `question`, the context is `context`.
_ALIASES = {
    "context": "context post prompt question query instruction input source src user human message utterance",
    "reply": "reply response answer completion output target tgt assistant bot",
    "s0": "s0 style0 informal modern everyday plain neutral source src input",
    "s1": "s1 style1 formal shakespeare shakespearean styled stylized original target tgt output rewrite",
    "text": "text sentence line content utterance quote tweet message body reply response",
    "style": "style label",
}


def find_fields(names: Sequence[str], corpus: Corpus) -> list[int | None]:
    """For each of the corpus's fields, its place among `names`."""
    plain = [_plain(name) for name in names]
    own = dict(zip(("s0", "s1"), map(_plain, corpus.style_names), strict=False))
    places: list[int | None] = []
    for field in FIELDS[corpus.kind]:
        aliases = [own.get(field), *_ALIASES[field].split()]
        found = (plain.index(form) for alias in aliases if alias for form in _forms(alias) if form in plain)
        places.append(next((place for place in found if place not in places), None))
    return places


def _forms(alias: str) -> tuple[str, ...]:
    return alias, f"{alias}text", f"{alias}s", f"{alias[:-1]}ies"


def _plain(name: str) -> str:
    """A title ends like a label, not like a sentence: `Question?` is someone's turn."""
    return re.sub(r"[\s_:#\ufeff-]", "", name[:100]).lower()
