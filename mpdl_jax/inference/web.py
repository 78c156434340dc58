"""The page of `mpdl serve`. It listens on this machine only, and sends nothing anywhere."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from data_pipeline.errors import UserError
from mpdl_jax.inference.chat import answer, remembered
from mpdl_jax.inference.generator import Generator
from mpdl_jax.settings.config import Generation, samples
from mpdl_jax.terminal import out

HOST = "127.0.0.1"
MAX_CHARACTERS = 10_000
MAX_REQUEST_BYTES = 2**20
MAX_WAITING = 32
MAX_STRENGTH, MAX_RERANK = 2.0, 16


def serve_page(generator: Generator, port: int) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    try:
        import gradio
    except ImportError as error:
        raise UserError("`mpdl serve` needs Gradio. Run `./run.sh mpdl serve RUN`, or `pip install gradio`.") from error
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    guards = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"]),
        Middleware(_limit_requests),
    ]
    page = _build(gradio, generator).queue(max_size=MAX_WAITING, api_open=False)
    try:
        page.launch(
            server_name=HOST,
            server_port=port,
            share=False,
            quiet=True,
            prevent_thread_lock=True,
            max_file_size=0,
            theme=gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
            app_kwargs={"middleware": guards},
        )
    except OSError as error:
        raise UserError(f"Cannot listen on {HOST}:{port}. Choose another --port.") from error
    out.print(f"http://{HOST}:{port}")
    threading.Event().wait()


def _build(gradio: Any, generator: Generator) -> Any:
    config, turns = generator.weights.run.config, itertools.count()

    def checked(text: object, strength: float, rerank: int = 1) -> Generation:
        if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_CHARACTERS:
            raise gradio.Error(f"Write between 1 and {MAX_CHARACTERS:,} characters.", print_exception=False)
        if not (0 <= strength <= MAX_STRENGTH and 1 <= rerank <= MAX_RERANK):
            raise gradio.Error("A slider's value is out of its range.", print_exception=False)
        if len(generator.weights.run.tokenizer.encode([text])[0]) > config.data.max_tokens:
            gradio.Warning(
                f"The model learned from texts of up to {config.data.max_tokens} tokens, "
                "and handles only that much of this one."
            )
        each = int(rerank) if samples(config.generation.reply) else 1
        return config.generation.model_copy(update={"strength": strength, "rerank": each})

    def reply(text: str, strength: float, rerank: int) -> list[str]:
        settings, turn = checked(text, strength, rerank), next(turns)
        asked = remembered(generator, [], text)
        return [answer(generator, asked, style, settings, config.seed, turn) for style in (0, 1)]

    def rewrite(text: str, strength: float) -> list[str]:
        settings = checked(text, strength)
        return [generator.rewrite([text], style, settings, config.seed)[0] for style in (0, 1)]

    def tab(title: str, label: str, function: Callable[..., list[str]]) -> None:
        with gradio.Tab(title):
            text = gradio.Textbox(label=label, max_lines=1, max_length=MAX_CHARACTERS)
            with gradio.Row():
                inputs = [
                    text,
                    gradio.Slider(
                        0,
                        MAX_STRENGTH,
                        min(max(config.generation.strength, 0), MAX_STRENGTH),
                        step=0.1,
                        label="Strength of the style",
                    ),
                ]
                if function is reply:
                    inputs.append(
                        gradio.Slider(1, MAX_RERANK, min(config.generation.rerank, MAX_RERANK), step=1, label="Best of")
                    )
            button = gradio.Button(title, variant="primary")
            with gradio.Row():  # Text boxes, so that nothing is read as HTML or Markdown.
                outputs = [
                    gradio.Textbox(label=f"{title} in {name}", lines=3, interactive=False)
                    for name in config.data.styles
                ]
            gradio.on(
                [text.submit, button.click],
                function,
                inputs,
                outputs,
                api_name=function.__name__,
                concurrency_id="model",
            )

    with gradio.Blocks(title=f"{config.name} · mpdl-jax", analytics_enabled=False) as page:
        tab("Reply", "Your message", reply)
        if config.method.transfer != "none":
            tab("Rewrite", "Your text", rewrite)
    return page


def _limit_requests(app: Any) -> Any:
    from starlette.responses import PlainTextResponse

    async def limited(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = dict(scope.get("headers", ()))
        if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > MAX_REQUEST_BYTES:
            await PlainTextResponse(f"A request must state its length, at most {MAX_REQUEST_BYTES} bytes.", 413)(
                scope, receive, send
            )
        else:
            await app(scope, receive, send)

    return limited
