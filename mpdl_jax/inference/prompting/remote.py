"""A chat model at an OpenAI-compatible address."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import cycle, islice

import openai

from data_pipeline.errors import UserError
from mpdl_jax.inference.prompting.requests import Answer, Answered, Request

AT_ONCE = 4
RETRIES = 8  # Of a rate limit, a server's error or a lost connection. The library waits longer each time.
SECONDS = 600  # A server on a CPU may queue a request for minutes.
_THOUGHTS = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)
_ENDINGS = {"length": "length", "content_filter": "refused"}
_DECLINED = ("content_filter", "content_policy_violation")


class RemoteModel:
    def __init__(self, address: str, model: str | None, role: str = "teacher") -> None:
        self._role, self._variable = role, f"MPDL_{role.upper()}_KEY"
        self.address, self._model, self._key = address, model, os.environ.get(self._variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{self._variable} holds a character that no key has. Set it again.")
        # Only this address gets the text, and it gets no key or account that was meant for another.
        self._client = openai.OpenAI(
            base_url=address.rstrip("/").removesuffix("/chat/completions"),
            api_key=self._key or "none",
            default_headers={"OpenAI-Organization": openai.Omit(), "OpenAI-Project": openai.Omit()},  # type: ignore[dict-item]
            max_retries=RETRIES,
            timeout=SECONDS,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def answer(self, requests: Sequence[Request]) -> Iterator[Answered]:
        """After a failure nothing more is sent, but what is on its way is still taken."""
        waiting, sent, failure = enumerate(requests), dict[Future[Answer], int](), None
        with ThreadPoolExecutor(AT_ONCE) as threads:
            while True:
                more = () if failure else islice(waiting, AT_ONCE - len(sent))
                sent |= {threads.submit(self._ask, request): place for place, request in more}
                if not sent:
                    break
                done = {future: sent.pop(future) for future in wait(sent, return_when=FIRST_COMPLETED).done}
                failure = failure or next(filter(None, map(Future.exception, done)), None)
                yield {place: future.result() for future, place in done.items() if not future.exception()}
        if failure:
            raise failure

    def close(self) -> None:
        self._client.close()

    def _ask(self, request: Request) -> Answer:
        turns = [("system", request.system), *zip(cycle(("user", "assistant")), request.turns)]
        try:
            choice = self._client.chat.completions.create(
                model=self._model or "",
                messages=[{"role": role, "content": text} for role, text in turns],  # type: ignore[misc]
                max_tokens=request.max_tokens,
                temperature=request.temperature,
                seed=request.seed,
            ).choices[0]
            text = _THOUGHTS.sub("", choice.message.content or "").strip().encode(errors="replace").decode()
        except openai.APIError as error:
            if error.code in _DECLINED:
                return Answer("", "refused")
            raise self._failure(error) from None
        except (AttributeError, TypeError, IndexError, ValueError):
            raise self._error(
                "answers with no chat completion", "Check the address, which usually ends in /v1"
            ) from None
        ending = "refused" if choice.message.refusal else _ENDINGS.get(choice.finish_reason, "stop")
        said = re.match(r"\W*(yes|no)\b", text.lower()) if request.yes_or_no else None
        return Answer(text, ending, said and float(said[1] == "yes"))  # type: ignore[arg-type]

    def _failure(self, error: openai.APIError) -> UserError:
        if not isinstance(error, openai.APIStatusError):
            return self._error("cannot be reached", "Start its server, or check the address")
        advice = {
            401: f"Put its key into {self._variable}",
            403: f"Put its key into {self._variable}",
            429: "Wait for its rate limit, or check your quota",
        }.get(error.status_code, f"Check --{self._role}-model, and the address, which usually ends in /v1")
        said = " ".join(error.response.text.split())
        said = said.replace(self._key, "[the key]") if self._key else said
        return self._error(
            f"answers {error.status_code} ({said[:200]})", "Check its server" if error.status_code >= 500 else advice
        )

    def _error(self, problem: str, advice: str) -> UserError:
        return UserError(
            f"{self.address} {problem}. {advice}. Its answers so far are saved, and the same command goes on from them."
        )
