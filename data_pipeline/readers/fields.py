"""Which named column or key plays which role."""

import re
from collections.abc import Sequence

from data_pipeline.errors import UserError
from data_pipeline.records import FIELDS, Corpus

Columns = dict[str, list[int]]  # By role, the best first. Only a context is made of several.
# Columns that say yes or no, and who then speaks.
FLAGS = {"ishuman": "user", "isuser": "user", "isbot": "assistant", "isassistant": "assistant"} | dict.fromkeys(
    ("isme", "isfromme", "fromme", "issender"), "me"
)
# Best first. A plural and a `_text` ending match too.
_ALIASES = {
    "context": "context post prompt question query instruction input human message utterance source src user",
    "reply": "reply response answer completion output target tgt assistant bot chosen",
    "s0": "s0 style0 informal modern everyday plain neutral source src input",
    "s1": "s1 style1 formal shakespeare shakespearean styled stylized original target tgt output rewrite rewritten",
    "style": "style label",
    "text": "text spokenwords playerline sentence line content utterance dialogue dialog speech quote tweet message "
    "body msg value reply response answer output completion strcontent",
    "speaker": "role from speaker character charactername speakername rawcharacter player sender sendername author "
    "authorname username actor agent name char person personscene user who speakeridx speakerid senderid authorid "
    "userid talker " + " ".join(FLAGS),
    "conversation": "conversationid convid dialogueid dialogid threadid chatid sessionid channelid roomid sceneid "
    "episodeid "
    "conversation thread chat session channel movie film play season seasonno seasonnumber episode episodeno "
    "episodenumber episodename episodetitle act scene sceneno scenenumber",
    "id": "messageid utteranceid tweetid commentid id",
    "parent": "parentid replyto inreplyto parentmessageid inresponsetotweetid",
    "order": "turn turnid turnindex turnnumber utteranceidx",
    "time": "timestampms timestamp datetime date createdat",
    "transcript": "chosen messages conversation dialogue dialog transcript chat text bestgeneratedconversation",
}
_TASKS, _INPUTS = "instruction prompt question query", "input context"
_FORMS = {
    role: [form for name in names.split() for form in (name, f"{name}text", f"{name}s", f"{name[:-1]}ies")]
    for role, names in (_ALIASES | {"task": _TASKS, "input": _INPUTS}).items()
}
_GIVEN_ROLES = ("speaker", "text", "conversation")


def plain_name(name: str) -> str:
    """A title ends like a label, not like a sentence: `Question?` is someone's turn."""
    return re.sub(r"[\s_:#\ufeff-]|(?<=no)\.$", "", name[:100].strip().lower())


def find(role: str, names: Sequence[str]) -> list[int]:
    places = {plain_name(name): place for place, name in reversed(list(enumerate(names)))}
    return [places[form] for form in _FORMS[role] if form in places]


def find_fields(names: Sequence[str], corpus: Corpus) -> list[int | None]:
    """For each of the corpus's fields, its place among `names`."""
    plain, places = list(map(plain_name, names)), list[int | None]()
    own = dict(zip(("s0", "s1"), map(plain_name, corpus.style_names), strict=False))
    for field in FIELDS[corpus.kind]:
        mine = [place for place, name in enumerate(plain) if name in (own.get(field), f"{own.get(field)}text")]
        places.append(next((place for place in mine + find(field, names) if place not in places), None))
    if corpus.kind == "transfer" and places[0] is None and "original" in plain:
        # Beside the name of an everyday style, the original is the styled text. Beside a rewrite, it is not.
        others = [place for place in (*places[1:], *find("s1", names)) if place not in (None, plain.index("original"))]
        return [plain.index("original"), others[0]] if others else [None, None]
    return places


def find_columns(names: Sequence[str], corpus: Corpus) -> Columns | None:
    """Either the corpus's own fields, or those of one message a row. None if the names give neither."""
    if corpus.reading.columns:
        return _given_columns(names, corpus)
    places = find_fields(names, corpus)
    if (
        corpus.kind != "text"
        and None not in places
        and not (corpus.kind == "dialogue" and _are_metadata(places, names))
    ):
        columns = {field: [place or 0] for field, place in zip(FIELDS[corpus.kind], places, strict=True)}
        parts = find("task", names)[:1] + find("input", names)
        if "context" in columns and len(parts) > 1:
            columns["context"] = parts if plain_name(names[parts[0]]) == "instruction" else sorted(parts)
        return _with_others(columns, ["speaker"], names)
    columns = _with_others({"text": find("text", names)}, ("speaker", "conversation", "parent", "order", "time"), names)
    if "parent" in columns:
        columns = _with_others(columns, ["id"], names)
    talks = corpus.kind == "dialogue" and columns.keys() & {"speaker", "conversation", "id"}
    return columns if columns["text"] and (corpus.kind == "text" or talks) else None


def describe_columns(columns: Columns, names: Sequence[str]) -> str:
    def name(place: int) -> str:
        return f"column {place + 1}" if names[place] == str(place + 1) else repr(names[place].strip()[:40])

    def shown(role: str, places: list[int]) -> str:
        return " + ".join(name(p) for p in (places if role in ("context", "conversation") else places[:1]))

    return ", ".join(f"{role} from {shown(role, places)}" for role, places in columns.items())


def columns_advice(corpus: Corpus) -> str:
    advice = f"--columns {','.join(FIELDS[corpus.kind]).upper()}, by name or by number from 1"
    return advice + ("; for one message a row, --columns speaker=A,text=B" if corpus.takes_conversations else "")


def _are_metadata(places: list[int | None], names: Sequence[str]) -> bool:
    """A tweet has a `source` beside its text, and a speaker's line may have a `target`."""
    context, reply = (plain_name(names[place or 0]) for place in places)
    texts = find("text", names)
    addressed = reply == "target" and places[0] in texts and bool(find("speaker", names))
    return addressed or (context in ("source", "user") and bool(set(texts) - set(places)))


def _with_others(columns: Columns, roles: Sequence[str], names: Sequence[str]) -> Columns:
    for role in roles:
        taken = {place for places in columns.values() for place in places}
        if role not in columns and (found := [place for place in find(role, names) if place not in taken]):
            columns = columns | {role: found}
    return columns


def _given_columns(names: Sequence[str], corpus: Corpus) -> Columns | None:
    fields, given, plain = FIELDS[corpus.kind], corpus.reading.columns, list(map(plain_name, names))
    allowed = (*fields, *_GIVEN_ROLES) if corpus.takes_conversations else fields
    if all(item.partition("=")[0].strip() in allowed and "=" in item for item in given):
        wanted = [(role.strip(), name) for role, _, name in (item.partition("=") for item in given)]
    elif len(given) == 2 and "text" in allowed and (corpus.kind == "text" or _is_speaker(given[0])):
        wanted = list(zip(("speaker", "text"), given, strict=True))
    else:
        wanted = list(zip(fields, given, strict=True)) if len(given) == len(fields) else []
    roles = {role for role, _ in wanted}
    if not (roles >= set(fields) or "text" in roles) or len({name for _, name in wanted}) < len(wanted):
        raise UserError(f"--columns {','.join(given)} does not fit a {corpus.kind} file. Use {columns_advice(corpus)}.")
    columns: Columns = {}
    for role, name in wanted:
        if name.strip().isdecimal() and len(name) < 9 and 0 < int(name) <= len(names):
            columns.setdefault(role, []).append(int(name) - 1)
        elif plain_name(name) in plain:
            columns.setdefault(role, []).append(plain.index(plain_name(name)))
        else:
            return None
    return _with_others(columns, ("speaker", "conversation")[: 1 + ("text" in roles)], names)


def _is_speaker(name: str) -> bool:
    return bool(find("speaker", [name]) and not find("context", [name]))
