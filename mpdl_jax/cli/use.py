"""`mpdl generate`, `rewrite`, `chat`, `serve` and `export`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import mpdl_jax
from data_pipeline.errors import UserError
from mpdl_jax.cli.options import Run, Seed, Step, Style
from mpdl_jax.cli.streams import print_each, read_lines, typed_lines
from mpdl_jax.entry_point import start_devices
from mpdl_jax.inference.settings import generation_with
from mpdl_jax.runs.folder import RunFolder
from mpdl_jax.settings.config import Decoding
from mpdl_jax.terminal import err, out, printable, printable_lines, warn

if TYPE_CHECKING:
    from mpdl_jax.inference.generator import Generator

Input = Annotated[Path | None, Option("--input", metavar="FILE", help="One text a line; by default standard input.")]
Greedy = Annotated[bool, Option("--greedy", help="The plain argmax, with no blocking, minimum length or reranking.")]
TopK = Annotated[int | None, Option(min=1, help="Sample among the K likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that hold this share.")]
Beam = Annotated[int | None, Option(min=1, help="Beam search with N beams.")]
Temperature = Annotated[float | None, Option(help="Of sampling.")]
Strength = Annotated[float | None, Option(help="For the target style: 0 is S0, 1 is S1, and more is stronger.")]
Rerank = Annotated[int | None, Option(min=1, help="Sample N replies and keep the best.")]
MaxTokens = Annotated[
    int | None, Option(min=1, metavar="N", help="Stop a text that the model has not ended by then; by default 512.")
]
Persona = Annotated[str | None, Option(metavar="TEXT", help="On a chat base: a line that says who replies.")]


def generate(
    run: Run,
    style: Style = "s1",
    input_file: Input = None,
    greedy: Greedy = False,
    top_k: TopK = None,
    top_p: TopP = None,
    beam: Beam = None,
    temperature: Temperature = None,
    strength: Strength = None,
    rerank: Rerank = None,
    max_tokens: MaxTokens = None,
    seed: Seed = 0,
    step: Step = None,
    persona: Persona = None,
) -> None:
    """Reply to each line."""
    folder = RunFolder.open(run).with_persona(persona)
    decoding = _decoding(folder.config.generation.reply, greedy, top_k, top_p, beam, temperature)
    settings = generation_with(folder.config, reply=decoding, strength=strength, rerank=rerank, max_tokens=max_tokens)
    (folder, index), lines = folder.styled(style), read_lines(input_file)
    reply = open_generator(folder, step).reply
    print_each(lines, lambda some, first: reply(some, index, settings, seed, first).reported(settings, first))


def rewrite(
    run: Run,
    style: Style = "s1",
    input_file: Input = None,
    greedy: Greedy = False,
    top_k: TopK = None,
    top_p: TopP = None,
    beam: Beam = None,
    temperature: Temperature = None,
    strength: Strength = None,
    max_tokens: MaxTokens = None,
    seed: Seed = 0,
    step: Step = None,
) -> None:
    """Say each line in a style, a sentence at a time."""
    folder = RunFolder.open(run)
    decoding = _decoding(folder.config.generation.rewrite, greedy, top_k, top_p, beam, temperature)
    settings = generation_with(folder.config, rewrite=decoding, strength=strength, max_tokens=max_tokens)
    (folder, index), lines = folder.styled(style), read_lines(input_file)
    say = open_generator(folder, step).rewrite
    print_each(lines, lambda some, first: say(some, index, settings, seed, first).reported(settings, first))


def chat(
    run: Run,
    style: Style = "s1",
    strength: Strength = None,
    rerank: Rerank = None,
    max_tokens: MaxTokens = None,
    seed: Seed = 0,
    step: Step = None,
    persona: Persona = None,
) -> None:
    """Chat in the terminal, switching styles as you go."""
    folder = RunFolder.open(run).with_persona(persona)
    names, (view, index) = folder.config.data.all_names, folder.styled(style)
    settings = generation_with(folder.config, strength=strength, rerank=rerank, max_tokens=max_tokens)
    generator, usage = (
        open_generator(view, step),
        f"Commands: /style {'|'.join(names)}, /strength NUMBER, /new, /quit",
    )
    from mpdl_jax.inference.chat import answer, remembered
    from mpdl_jax.inference.generator import at_limit

    err.print(printable(usage))
    turns: list[str] = []
    for number, line in enumerate(typed_lines()):
        command, _, argument = line.strip().partition(" ")
        try:
            if command in ("/quit", "/exit"):
                return
            if command == "/style":
                generator, index = generator.styled(argument.strip()) if argument else (generator, 1 - index)
            elif command == "/strength":
                settings = generation_with(
                    folder.config, strength=argument.strip(), rerank=rerank, max_tokens=max_tokens
                )
            elif command == "/new":
                turns = []
            elif command.startswith("/"):
                err.print(printable(usage))
            elif command:
                asked = remembered(generator, turns, line)
                reply, finished = answer(generator, asked, index, settings, seed, number)
                turns = [*asked, reply]
                out.print(printable_lines(f"{generator.weights.run.style_name if index else names[0]}: {reply}"))
                if not finished:
                    warn(f"This reply stops short {at_limit(settings)}")
        except UserError as error:
            err.print(printable(str(error)))


def serve(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders. Each style of each is a model.")],
    host: Annotated[str, Option(help="An address that others can reach needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 7860,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="Every request must then bring it; by default MPDL_API_KEY.")
    ] = None,
    context: Annotated[
        int | None, Option(min=128, max=2**17, help="Tokens of all running requests together; by default, as fits.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Lets another site's page call the API. Repeatable.")
    ] = None,
    step: Step = None,
) -> None:
    """Serve a chat page, and an API that OpenAI's clients can use."""
    start_devices(shares_card=True)
    mpdl_jax.serve(
        runs, host=host, port=port, api_key=api_key, context=context, allow_origin=allow_origin or (), step=step
    )


def export(
    run: Run,
    folder: Annotated[Path, Argument(metavar="PATH", help="A new folder, or for GGUF a new file.")],
    style: Style = "s1",
    rewrites: Annotated[bool, Option("--rewrite", help="The mapping that rewrites, not the one that replies.")] = False,
    strength: Strength = None,
    step: Step = None,
    persona: Persona = None,
    kind: Annotated[
        Literal["transformers", "gguf", "peft"] | None,
        Option("--format", help="GGUF is for llama.cpp and Ollama, and the default for a .gguf. PEFT is the adapters."),
    ] = None,
    bits: Annotated[int | None, Option(metavar="16|8", help="Of a GGUF file's weights; by default 16.")] = None,
) -> None:
    """Write one style as a plain model, for transformers, llama.cpp or Ollama."""
    how = {"format": kind, "bits": bits, "rewrite": rewrites, "strength": strength, "step": step, "persona": persona}
    out.print(printable(str(mpdl_jax.export(run, folder, style=style, **how))))  # type: ignore[arg-type]


def open_generator(run: RunFolder, step: str | None = None) -> Generator:
    from mpdl_jax.inference.prompted import generator_for
    from mpdl_jax.inference.weights import Weights

    start_devices(shares_card=True)
    return generator_for(Weights(run, step=step))


def _decoding(
    own: Decoding, greedy: bool, top_k: int | None, top_p: float | None, beam: int | None, temperature: float | None
) -> dict[str, Any]:
    """What changes in the run's own decoding."""
    samples = top_k is not None or top_p is not None or temperature is not None
    if greedy + samples + (beam is not None) > 1:
        raise UserError("Choose one of --greedy, --beam, or sampling with --top-k, --top-p and --temperature.")
    if greedy:
        return Decoding().model_dump()
    if beam:
        return {"beams": beam, "top_k": 1, "soft_max_tokens": 0}
    changes: dict[str, Any] = {"beams": 1} if samples else {}
    if top_k is not None or top_p is not None or (samples and own.top_k == 1):
        changes |= {"top_k": top_k or 0, "top_p": 1.0 if top_p is None else top_p}
    return changes | ({} if temperature is None else {"temperature": temperature})
