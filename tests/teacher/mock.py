"""An OpenAI-style server on the loopback address, which speaks the toy's style and fails when it is told to."""

import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mpdl_jax.teacher import prompts
from tests.toy import COLOURS, STYLED

PLAIN = {styled: plain for plain, styled in STYLED.items()}
NONSENSE = "gold gold"


def completion(content, finish_reason="stop", **more):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", "content": content, **more}}
    return 200, {"choices": [choice]}


def teacher(asked):
    system, last = asked["messages"][0]["content"], asked["messages"][-1]["content"]
    if system == prompts.PLAIN:
        return completion(" ".join(PLAIN.get(word, word) for word in last.split()))
    if system == prompts.SENSE:
        return completion("No." if NONSENSE in last else "Yes")
    rng = random.Random(asked["seed"])
    words = rng.choices([*rng.choice([PLAIN, PLAIN, STYLED]), *COLOURS], k=6)
    facts = [message["content"].split('"')[1] for message in asked["messages"][-5:-1] if '"' in message["content"]]
    return completion(f'"{" ".join(words)}"' if "?" not in last or rng.random() < 0.7 else " ".join([*words, *facts]))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["Authorization"])
        if (answer := self.server.answer(asked)) is None:
            return
        status, body = answer
        if status == 200:
            self.server.answered.append(asked)
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Retry-After-Ms": "1", "Location": "/away"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock_teacher(answer=teacher):
    """`server.answer` gives a status and a body, or None to hang up."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.answered, server.keys = answer, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
