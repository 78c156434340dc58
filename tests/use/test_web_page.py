import http.client
import re

import pytest

from mpdl_jax.inference.web import MAX_REQUEST_BYTES
from tests.toy import start, styled
from tests.training.test_devices import free_port


def test_the_page_replies_and_rewrites_in_a_browser(toy_run, page):
    from playwright.sync_api import expect

    pytest.importorskip("gradio")
    port, elsewhere = free_port(), []
    server = start("serve", toy_run, "--port", port)
    try:
        address = server.stdout.readline().strip()
        assert address == f"http://127.0.0.1:{port}", server.stderr.read()
        page.on(
            "request",
            lambda request: (
                request.method == "POST" and not request.url.startswith(address) and elsewhere.append(request.url)
            ),
        )
        page.goto(address)
        page.get_by_label("Your message").fill("what red cat")
        page.get_by_role("button", name="Reply", exact=True).last.click()
        expect(page.get_by_label("Reply in plain")).to_have_value(re.compile("^I .* dog$"), timeout=90_000)
        expect(page.get_by_label("Reply in fancy")).to_have_value(re.compile("^thou .* moon$"))
        page.get_by_role("tab", name="Rewrite").click()
        page.get_by_label("Your text").fill("I see the red dog")
        page.get_by_label("Your text").press("Enter")
        expect(page.get_by_label("Rewrite in fancy")).to_have_value(styled("I see the red dog"), timeout=90_000)
        assert not elsewhere

        for headers, status in (
            ({"Content-Length": str(MAX_REQUEST_BYTES + 1)}, 413),
            ({"Host": "other.invalid"}, 400),
        ):
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
            connection.request("POST", "/gradio_api/queue/join", headers=headers)
            assert connection.getresponse().status == status
    finally:
        server.kill()
        server.communicate()
