"""The chat page, in a browser, on a desktop and on a phone."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from mpdl_jax.inference.engine.sample import Sample
from tests.servers import CONTEXT, free_port, listening
from tests.toy import styled

expect.set_options(timeout=30_000)
WHOLE = re.compile(r"^[^…]+$")


@pytest.fixture(params=[(1280, 800), (360, 640)], ids=["desktop", "phone"])
def page(page, request):
    errors = []
    page.set_viewport_size(dict(zip(("width", "height"), request.param, strict=True)))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert errors == []


def open_chat(page, address, model="chat run:fancy"):
    page.goto(address)
    page.get_by_label("Character").select_option(model)
    expect(page).to_have_title(re.compile(model))


def box(page):
    return page.get_by_label("Your message")


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def messages(page):
    return page.locator("#log .message")


def replies(page):
    return page.locator("#log .text")


def test_it_chats_in_both_styles_rewrites_and_loads_nothing_from_elsewhere(characters, page):
    asked, (width, height) = [], page.viewport_size.values()
    page.on("request", lambda request: asked.append(request.url))
    with listening(characters[:1]) as address:
        page.goto(address)
        expect(page.get_by_role("heading")).to_have_text("run:fancy")
        send(page, "what red cat")
        expect(replies(page)).to_have_text([re.compile(r"I \w+ the red dog$"), re.compile("moon$")])
        plain, fancy = (reply.bounding_box() for reply in replies(page).all())
        assert (plain["y"] == fancy["y"]) == (width > 1000)
        assert page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]") == [width, height]
        assert page.locator("#log").bounding_box()["height"] > 0.6 * height
        expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)

        send(page, "<b>*cat's*</b> & $$x$$")
        expect(messages(page)).to_have_text(["what red cat", "<b>*cat's*</b> & $$x$$"])
        press(page, "Rewrite")
        page.get_by_label("Your text").fill("I see the red dog")
        page.get_by_label("Your text").press("Control+Enter")
        expect(page.locator("#rewrites .text").last).to_have_text(styled("I see the red dog"))
    assert asked and all(url.startswith(address) for url in asked)


def test_quick_typing_loses_nothing_and_each_message_is_answered_with_its_history(address, characters, held, page):
    open_chat(page, address)
    box(page).press("Enter")
    page.keyboard.type("what red cat\n\nwhere blue dog\n")
    expect(messages(page)).to_have_text(["what red cat", "where blue dog"])
    expect(replies(page)).to_have_text(["…"] * 4)
    expect(page.get_by_role("status").last).to_be_empty()
    held.allow.set()
    expect(replies(page)).to_have_text([WHOLE] * 4)
    template = characters[1].run.tokenizer.template
    history = len(template.prefix) + sum(map(len, template.between_turns)) + 3 + 5 + 3
    assert max(len(token.slots) for tokens in held.passes for token in tokens) > history

    held.allow.clear()
    press(page, "Retry")
    expect(replies(page)).to_have_text([WHOLE, WHOLE, "…", "…"])
    press(page, "Start over")
    expect(messages(page)).to_have_count(0)
    held.allow.set()
    send(page, "how gold fish")
    press(page, "Undo")
    expect(replies(page)).to_have_text([WHOLE] * 4)
    press(page, "Undo")
    expect(messages(page)).to_have_text(["how gold fish"])


def test_a_conversation_survives_a_reload_a_network_cut_and_a_restart(characters, held, page, monkeypatch):
    accept, port = Sample.accept, free_port()

    def pause_at_thou(sample, logits):
        accept(sample, logits)
        if sample.text == "thou":
            monkeypatch.setattr(Sample, "accept", accept)
            held.allow.clear()

    monkeypatch.setattr(Sample, "accept", pause_at_thou)
    held.allow.set()
    with listening(characters, port=port) as address:
        open_chat(page, address)
        send(page, "what red cat")
        expect(replies(page).last).to_have_text(re.compile("thou.* …"))
    expect(page.locator("#status")).to_contain_text("out of reach")  # The stream broke off in mid-reply.
    held.allow.set()
    with listening(characters, port=port):
        expect(replies(page)).to_have_text([WHOLE, re.compile("^thou .* red moon$")])
        page.context.set_offline(True)
        send(page, "where blue dog")
        expect(page.locator("#status")).to_contain_text("out of reach")
        held.allow.clear()
        page.context.set_offline(False)
        page.reload()
        expect(replies(page)).to_have_text([WHOLE, WHOLE, "…", "…"])
        held.allow.set()
        expect(replies(page)).to_have_text([WHOLE] * 4)
        expect(messages(page)).to_have_text(["what red cat", "where blue dog"])


def test_a_new_reply_comes_into_view_and_a_long_paste_stays_whole(address, page):
    open_chat(page, address, "run:fancy")
    box(page).press_sequentially("what red cat\n" * 8)
    expect(replies(page)).to_have_text([WHOLE] * 16)
    page.locator("#log").evaluate("log => log.scrollTop = 0")
    expect(replies(page).last).not_to_be_in_viewport()
    send(page, "where blue dog")
    expect(replies(page)).to_have_text([WHOLE] * 18)
    expect(replies(page).last).to_be_in_viewport(ratio=1)
    press(page, "Settings")
    expect(replies(page).last).to_be_in_viewport(ratio=1)

    send(page, paste := "the cat " * 20 * CONTEXT + "end")
    expect(page.locator("#status")).to_contain_text("too long")
    expect(box(page)).to_have_value(paste)
    expect(messages(page)).to_have_count(9)


def test_the_sliders_show_their_focus_and_say_what_they_do_legibly(address, page):
    def luminance(color):
        shares = np.array(re.findall(r"\d+", color), float) / 255
        return np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92) @ [0.2126, 0.7152, 0.0722]

    open_chat(page, address)
    press(page, "Settings")
    page.keyboard.press("Tab")
    expect(slider := page.get_by_role("slider", name="Strength")).to_have_css("outline-style", "solid")
    expect(slider).to_have_accessible_description(re.compile("everyday"))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colors = page.evaluate("[getComputedStyle(about).color, getComputedStyle(document.body).backgroundColor]")
        darker, lighter = sorted(map(luminance, colors))
        assert (lighter + 0.05) / (darker + 0.05) > 4.5
    slider.press("Home")
    box(page).fill("what red cat")
    page.reload()
    expect(page).to_have_title(re.compile("chat run"))
    box(page).press("Enter")
    expect(replies(page)).to_have_text([re.compile("red dog$")] * 2)


def test_seven_tabs_load_and_share_the_conversation(address, page):
    tabs = [page, *(page.context.new_page() for _ in range(6))]
    for tab in tabs:
        open_chat(tab, address)
    send(tabs[0], "what red cat")
    expect(replies(tabs[-1])).to_have_text([WHOLE] * 2)
    send(tabs[-1], "where blue dog")
    expect(messages(tabs[0])).to_have_text(["what red cat", "where blue dog"])
