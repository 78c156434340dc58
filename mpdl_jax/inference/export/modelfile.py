"""An export's Modelfile. Ollama takes a template in Go's language, so we spell ours out from the run's tokens."""

import json
from contextlib import suppress

from data_pipeline.chat_template import with_system_prompt
from data_pipeline.errors import UserError
from data_pipeline.template import Ids
from data_pipeline.tokenizer import read_backend
from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import samples

PLACEHOLDER = "Quokka"
IS_LAST = "eq (len (slice $.Messages $n)) 1"


def modelfile(model: Merged, file_name: str) -> str:
    run, decoding = model.run, model.decoding
    parameters = {
        "temperature": decoding.temperature if samples(decoding) else 0,
        "top_k": decoding.top_k,
        "top_p": decoding.top_p,
        "repeat_penalty": 1,
        "num_predict": model.max_tokens,
    }
    lines = [f'FROM "./{file_name}"', f'TEMPLATE """{_template(run)}"""']
    return "".join(f"{line}\n" for line in (*lines, *(f"PARAMETER {key} {value}" for key, value in parameters.items())))


def _template(run: RunFolder) -> str:
    template, backend = run.tokenizer.template, read_backend(run.path)

    def spelt(ids: Ids) -> str:
        return backend.decode(list(ids), skip_special_tokens=False)

    opening, ending = _literal(spelt(template.prefix)), _literal(spelt(template.suffix))
    with suppress(UserError):  # Some bases take no system message.
        prompt = "\n".join(filter(None, (run.config.model.system_prompt, PLACEHOLDER)))
        before, _, after = spelt(with_system_prompt(run.path, template, prompt).prefix).rpartition(PLACEHOLDER)
        system = _literal(before) + "{{ .System }}" + _literal(after)
        opening = "{{ if .System }}" + system + "{{ else }}" + opening + "{{ end }}"
    content = _literal(" " if template.lead == " " else "") + "{{ .Content }}"
    turns = "{{ if " + IS_LAST + " }}" + content + ending
    for role, between in zip(("user", "assistant"), template.between_turns or (), strict=False):
        turns += '{{ else if eq .Role "' + role + '" }}' + content + _literal(spelt(between))
    return opening + "{{ range $n, $_ := .Messages }}" + turns + "{{ end }}{{ end }}"


def _literal(text: str) -> str:
    """Quoted, so that neither Go nor the Modelfile's reader takes a part of it for their own."""
    return text and "{{ " + json.dumps(text, ensure_ascii=False) + " }}"
