"""A run's chat template, spelt out from its tokens: in Go's language for Ollama, and in Jinja for a GGUF file."""

import json
import re
from contextlib import suppress
from typing import NamedTuple, Self

from data_pipeline.chat_template import with_system_prompt
from data_pipeline.errors import UserError
from data_pipeline.template import Ids
from data_pipeline.tokenizer import read_backend
from mpdl_jax.runs.folder import RunFolder

PLACEHOLDER = "Quokka"


class SpeltTemplate(NamedTuple):
    opening: str
    around_system: tuple[str, str] | None  # In place of the opening. It begins with the run's own prompt.
    lead: str  # Before each turn.
    after: dict[str, str]  # An earlier turn, by its role.
    ending: str

    @classmethod
    def of(cls, run: RunFolder) -> Self:
        template, backend, around = run.tokenizer.template, read_backend(run.path), None

        def spelt(ids: Ids) -> str:
            return backend.decode(list(ids), skip_special_tokens=False)

        with suppress(UserError):  # Some bases take no system message.
            prompt = "\n".join(filter(None, (run.config.model.system_prompt, PLACEHOLDER)))
            around = spelt(with_system_prompt(run.path, template, prompt).prefix).rpartition(PLACEHOLDER)[::2]
        after = dict(zip(("user", "assistant"), map(spelt, template.between_turns or ()), strict=False))
        return cls(spelt(template.prefix), around, " " * (template.lead == " "), after, spelt(template.suffix))

    def in_go(self) -> str:
        opening, content = _go(self.opening), _go(self.lead) + "{{ .Content }}"
        if self.around_system:
            system = "{{ .System }}".join(map(_go, self.around_system))
            opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
        turns = "{{ if eq (len (slice $.Messages $n)) 1 }}" + content + _go(self.ending)
        for role, text in self.after.items():
            turns += '{{ else if eq .Role "' + role + '" }}' + content + _go(text)
        return opening + "{{ range $n, $_ := .Messages }}" + turns + "{{ end }}{{ end }}"

    def in_jinja(self) -> str:
        """If the base's own speaks of tools or thinking, Ollama prefers it to the Modelfile's, and offers both."""
        opening, content = _jinja(self.opening), _jinja(self.lead) + "{{ message.content | trim }}"
        if self.around_system:
            system = "{{ messages[0].content | trim }}".join(map(_jinja, self.around_system))
            opening = '{% if messages[0].role == "system" %}' + system + "{% else %}" + opening + "{% endif %}"
        turns = '{% if loop.last and message.role == "user" %}' + content
        turns += "{% if add_generation_prompt %}" + _jinja(self.ending) + "{% endif %}"
        for role, text in self.after.items():
            turns += '{% elif message.role == "' + role + '" %}' + content + _jinja(text)
        return opening + "{% for message in messages %}" + turns + "{% endif %}{% endfor %}"


def _go(text: str) -> str:
    """Quoted, so that neither the template's reader nor the Modelfile's takes a part of it for their own."""
    return text and "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _jinja(text: str) -> str:
    """Broken inside the words that Ollama looks for, since a prompt or an empty <think> block may hold them."""
    return "".join(map(_go, re.split(r"(?<=too)(?=l)|(?<=thin)(?=k>)", text)))
