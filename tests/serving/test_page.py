"""The chat page, in a browser."""

import gc
import re

import pytest
from gradio_client import Client
from playwright.sync_api import expect

from mpdl_jax.inference.engine.sample import Sample
from tests.servers import listening
from tests.toy import styled

expect.set_options(timeout=60_000)


def send(page, text):
    box = page.get_by_label("Your message").locator("visible=true")
    box.fill(text)
    box.press("Enter")
    expect(box).to_have_value("")


def open_chat_run(page, address):
    page.goto(address)
    expect(note := page.get_by_text("answers each message by itself")).to_be_visible()
    page.get_by_role("tab", name="chat run").click()
    expect(note).to_be_hidden()


def bubbles(page, role):
    return page.get_by_test_id(role).locator("visible=true")


@pytest.mark.parametrize("width", [1280, 375])
def test_the_page_keeps_a_chat_in_both_styles_and_rewrites(characters, page, width):
    elsewhere = []
    with listening(characters[:1]) as address:
        page.on("request", lambda request: request.url.startswith(("data:", address)) or elsewhere.append(request))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(address)
        send(page, "what red cat")
        expect(bubbles(page, "bot")).to_have_text([re.compile(r"I \w+ the red dog\s*$"), re.compile(r"moon\s*$")])
        plain, fancy = (bubble.bounding_box() for bubble in bubbles(page, "bot").all())
        assert (plain["y"] == fancy["y"]) == (width > 1000)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        send(page, "<b>*cat's*</b> & $$x$$")
        expect(bubbles(page, "user")).to_have_text(["what red cat", "<b>*cat's*</b> & $$x$$"] * 2)
        page.get_by_role("button", name="Start over").click()
        expect(bubbles(page, "user")).to_have_count(0)

        page.get_by_role("tab", name="Rewrite").click()
        page.get_by_label("Your text").fill("I see the red dog")
        page.get_by_label("Your text").press("Enter")
        expect(page.get_by_label("Rewrite in fancy")).to_have_value(styled("I see the red dog"))
        assert not [request.url for request in elsewhere if request.method == "POST"]


def test_a_message_sent_while_a_reply_is_pending_is_answered_next_with_its_history(address, characters, held, page):
    open_chat_run(page, address)
    send(page, "what red cat")
    send(page, "where blue dog")
    expect(bubbles(page, "bot")).to_have_text(["…"] * 4)
    held.allow.set()
    expect(bubbles(page, "bot")).to_have_text([re.compile(r"^[^…]+$")] * 4)
    expect(bubbles(page, "bot").nth(2)).to_contain_text("thy red moon")
    template = characters[1].run.tokenizer.template
    history = len(template.prefix) + sum(map(len, template.between_turns)) + 3 + 5 + 3
    assert max(len(token.slots) for tokens in held.passes for token in tokens) > history

    held.allow.clear()
    page.get_by_role("button", name="Retry").locator("visible=true").last.click()
    expect(bubbles(page, "bot").nth(1)).to_have_text("…")
    held.allow.set()
    expect(bubbles(page, "bot")).to_have_text([re.compile(r"^[^…]+$")] * 4)
    expect(bubbles(page, "user")).to_have_text(["what red cat", "where blue dog"] * 2)


def test_the_reply_shows_as_it_grows(address, held, page, monkeypatch):
    accept = Sample.accept

    def pause_at_thou(sample, logits):
        """Counting passes would not do: the other style's reply can take the first ones alone."""
        accept(sample, logits)
        if sample.text == "thou":
            held.allow.clear()

    monkeypatch.setattr(Sample, "accept", pause_at_thou)
    held.allow.set()
    open_chat_run(page, address)
    send(page, "what red cat")
    expect(bubbles(page, "bot").last).to_have_text(re.compile("thou.* …"))
    held.allow.set()
    expect(bubbles(page, "bot").last).to_have_text(re.compile(r"moon\s*$"))


def test_gradios_routes_answer_programs(address):
    client = Client(address, verbose=False, httpx_kwargs={"trust_env": False}, analytics_enabled=False)
    plain, fancy = client.predict("what red cat", 1, 4, api_name="/reply")
    assert plain.endswith("red dog") and fancy.endswith("red moon")
    assert client.predict(text="I see the red dog", api_name="/rewrite")[1] == styled("I see the red dog")
    client.close()


def test_starting_over_during_a_reply_logs_no_error(address, held, page, caplog):
    open_chat_run(page, address)
    send(page, "what red cat")
    expect(bubbles(page, "bot")).to_have_text(["…"] * 2)
    page.get_by_role("button", name="Start over").locator("visible=true").click()
    expect(bubbles(page, "user")).to_have_count(0)
    held.allow.set()
    send(page, "what red cat")
    expect(bubbles(page, "bot")).to_have_text([re.compile(r"^[^…]+$")] * 2)
    gc.collect()  # asyncio reports an exception that nobody read when its future is freed.
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
