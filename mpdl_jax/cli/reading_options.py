"""The options that say how a file is read, which `data` and the train options share."""

from enum import StrEnum
from typing import Annotated, Any, Literal

from typer import Option

from data_pipeline.corpora import FILES
from data_pipeline.errors import UserError
from data_pipeline.spec import Readings
from mpdl_jax.settings.loading import Flat

PANEL = "Reading a file"
LayoutName = StrEnum("LayoutName", "lines prose script table aligned")
ProseName = StrEnum("ProseName", "speech narration all")
MarkupName = StrEnum("MarkupName", "keep strip")


def _option(description: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=description, rich_help_panel=PANEL, **more)


SpeakerName = Annotated[str | None, _option("Take this speaker's lines and replies.", metavar="NAME")]
Columns = Annotated[str | None, _option("The columns to read, by name or number.", metavar="A,B")]
Header = Annotated[bool | None, _option("Whether the first row names the columns.", "--header/--no-header")]
Layout = Annotated[LayoutName | None, _option("What kind of text a file is.")]
Prose = Annotated[ProseName | None, _option("Which sentences of a book to take.")]
Markup = Annotated[MarkupName | None, _option("What to do with tags in the text.")]
Private = Annotated[
    Literal["drop", "keep"] | None,
    _option("What to do with records that hold a password, a phone number or the like; by default drop."),
]


def reading_settings(given: dict[str, Any], typed: Flat) -> Flat:
    """`given` has the options that were set, for the one corpus among `typed` that is the user's own."""
    sources = {corpus: typed.get(f"data.{corpus}") or () for corpus in Readings.model_fields}
    names = {corpus: [source] if isinstance(source, str) else list(source) for corpus, source in sources.items()}
    own = [corpus for corpus, files in names.items() if files and files[0] not in FILES]
    settings: Flat = {}
    for key, value in given.items():
        corpora = ["style_text"] if key == "prose" else own
        if not corpora or any(names[corpus] != names[corpora[0]] for corpus in corpora):
            raise UserError(
                f"--{key} does not say which corpus it is for. In its place, give "
                f"--set data.reading.CORPUS.{key}={str(value).lower() if key == 'header' else value}, "
                f"where CORPUS is {' or '.join(own or sources)}."
            )
        settings |= {f"data.reading.{corpus}.{key}": value for corpus in corpora}
    return settings
