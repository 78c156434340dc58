"""An export's Modelfile, for Ollama."""

from mpdl_jax.inference.export.merged import Merged
from mpdl_jax.inference.export.templates import SpeltTemplate
from mpdl_jax.settings.config import samples


def modelfile(model: Merged, file_name: str) -> str:
    decoding = model.decoding
    parameters = {
        "temperature": decoding.temperature if samples(decoding) else 0,
        "top_k": decoding.top_k,
        "top_p": decoding.top_p,
        "repeat_penalty": 1,
        "num_predict": model.max_tokens,
    }
    lines = [f'FROM "./{file_name}"', f'TEMPLATE """{SpeltTemplate.of(model.run).in_go()}"""']
    return "".join(f"{line}\n" for line in (*lines, *(f"PARAMETER {key} {value}" for key, value in parameters.items())))
