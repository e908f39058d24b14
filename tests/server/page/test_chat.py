"""The chat page in a real browser, against the running server."""

import re

import pytest
from playwright.sync_api import expect

from tests.server.harness import answering, loading
from tests.server.page.driver import Window

pytestmark = pytest.mark.slow

COMPLETIONS = "**/v1/chat/completions"
# A page that is reached over plain HTTP from another machine lacks these.
PLAIN_HTTP = "delete Navigator.prototype.clipboard; delete Crypto.prototype.randomUUID"
FILL_STORAGE = """() => {
    const put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = () => { throw new DOMException("", "QuotaExceededError"); };
    window.makeRoom = () => { IDBObjectStore.prototype.put = put; };
}"""


def test_the_miniature_answers_with_the_servers_defaults_and_its_speed_is_shown(chat, client, engine):
    chat.ask("Hello")
    expect(chat.page.locator(".speed")).to_have_text(re.compile(r"[\d.]+ tokens/s · \d+ written · \d+ in prompt"))
    expect(chat.answers).not_to_be_empty()
    expect(chat.page.get_by_role("heading", level=1)).to_have_text("miniature")
    assert chat.requests == [
        {"messages": [{"role": "user", "content": "Hello"}], "stream": True, "stream_options": {"include_usage": True}}
    ]


def test_a_reply_streams_with_its_reasoning_folded_and_its_markup_as_text(chat, script):
    markup = "<img src=x onerror=alert(1)>"
    script.write("It is **very", reasoning="Let me see.", after_release=f" safe**: {markup} ![a](http://a.test/a.png)")
    chat.send(markup)
    expect(chat.answers.locator("strong")).to_have_text("very")
    script.release()
    expect(chat.answers).to_have_text(f"It is very safe: {markup} a")
    expect(chat.page.locator("#announcement")).to_have_text(f"It is very safe: {markup} a")
    expect(chat.questions).to_have_text(markup)
    expect(chat.titles).to_have_text(markup)

    expect(chat.page.get_by_text("Let me see.")).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    expect(chat.page.get_by_text("Let me see.")).to_be_visible()
    script.write("Fine.")
    chat.ask("Go on")
    assert chat.requests[-1]["messages"][1]["reasoning_content"] == "Let me see."


def test_stop_retry_and_edit_keep_every_version(chat, script):
    script.write("First", after_release=" and never shown")
    chat.send("One")
    expect(chat.answers).to_have_text("First")
    chat.page.keyboard.press("Escape")
    expect(chat.page.locator(".ending")).to_have_text("Stopped.")
    script.write("Second")
    script.release()

    chat.button("Retry").click()
    expect(chat.answers).to_have_text("Second")
    assert chat.sent_texts() == ["One"]
    chat.wait_for_reply()
    chat.ask("Two")
    assert chat.sent_texts() == ["One", "Second", "Two"]

    script.write("Third")
    chat.button("Edit").first.click()
    chat.page.keyboard.type(" more\n")
    expect(chat.answers).to_have_text(["Third"])
    assert chat.sent_texts() == ["One more"]
    chat.wait_for_reply()

    chat.reload()
    expect(chat.questions).to_have_text(["One more"])
    chat.button("Previous version").click()
    expect(chat.questions).to_have_text(["One", "Two"])
    expect(chat.button("Previous version").first).to_be_focused()
    chat.button("Previous version").last.click()
    expect(chat.answers).to_have_text(["First"])


def test_settings_and_the_draft_are_kept_and_enter_respects_an_input_method(chat, script):
    def background():
        return chat.page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    chat.page.emulate_media(color_scheme="dark")
    assert background() != light
    chat.page.get_by_label("Thinking").select_option("off")
    chat.button("Settings").click()
    chat.page.get_by_label("System prompt").fill("Be brief.")
    chat.page.get_by_label("Theme").select_option("light")
    chat.button("Done").click()

    chat.draft.fill("你好")
    chat.draft.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat.draft.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    chat.draft.press("Shift+Enter")
    chat.reload()
    assert background() == light
    expect(chat.draft).to_be_focused()
    chat.page.keyboard.press("Enter")
    chat.wait_for_reply()
    [request] = chat.requests
    assert request["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好\n"}]
    assert request["chat_template_kwargs"] == {"enable_thinking": False}


def test_conversations_are_kept_and_two_tabs_lose_nothing(window, chat, client, script):
    chat.ask("Old")
    chat.new_chat()
    script.write("Half", after_release=" and whole")
    chat.send("Shared")
    expect(chat.answers).to_have_text("Half")

    # The second tab goes on from a reply that the first is still writing.
    other = window.open(client, chat.page.url)
    expect(other.page.locator(".ending")).to_contain_text("unfinished")
    chat.titles.last.click()
    script.write("Also")
    other.send("Meanwhile")
    script.release()
    expect(other.answers).to_have_text(["Half and whole", "Also"])
    expect(chat.questions).to_have_text(["Old"])
    other.wait_for_reply()
    chat.reload()
    chat.titles.first.click()
    expect(chat.answers).to_have_text(["Half and whole", "Also"])

    other.delete("Shared")
    expect(chat.page.locator("#notice")).to_contain_text("deleted in another tab")
    chat.reload()
    expect(chat.titles).to_have_text(["Old"])


def test_a_full_storage_is_reported_and_the_messages_are_saved_once_there_is_room(chat, script):
    chat.ask("Old")
    chat.new_chat()
    chat.page.evaluate(FILL_STORAGE)
    chat.ask("New")
    trouble = chat.page.locator("#storage-trouble")
    expect(trouble).to_contain_text("storage is full")
    chat.page.evaluate("makeRoom()")
    chat.delete("Old")
    expect(trouble).to_be_empty()
    chat.reload()
    expect(chat.titles).to_have_text(["New"])
    expect(chat.answers).to_have_text(["Hello."])


def test_errors_say_what_happened_and_keep_the_message(chat, script, model, engine):
    error = chat.page.locator(".reply .error")
    too_long = "q " * model.context
    chat.ask(too_long)
    expect(error).to_contain_text(re.compile("too long.*start a new chat", re.DOTALL))
    chat.button("Edit").click()
    expect(chat.page.get_by_label("Edited message")).to_have_value(too_long)

    engine.script = RuntimeError("a fault")
    chat.page.get_by_label("Edited message").fill("Short")
    chat.button("Save and send").click()
    expect(error).to_contain_text("failed")

    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    failures = {
        "cannot be reached": lambda route: route.abort(),
        "status 502": lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"),
        "connection to the server was lost": lambda route: route.fulfill(body=half),
    }
    for words, fail in failures.items():
        chat.page.route(COMPLETIONS, fail, times=1)
        chat.button("Retry").click()
        expect(error).to_contain_text(words)
    expect(chat.answers).to_have_text(["Half"])
    expect(chat.page.locator(".reply .versions")).to_be_hidden()
    expect(chat.questions).to_have_text(["Short"])


def test_the_page_shows_the_loading_then_asks_for_the_key_and_sends_what_waited(window, model, script):
    with loading(key="secret") as client:
        client.service.report("Converting", 1, 4)
        chat = window.open(client)
        expect(chat.page.locator("#loading")).to_contain_text(re.compile(r"Converting\s+25%"))
        chat.send("Early")
        with answering(client, model):
            key = chat.page.get_by_label("API key")
            key.fill("wrong")
            key.press("Enter")
            expect(chat.page.get_by_text("refused the last key")).to_be_visible()
            key.fill("secret")
            key.press("Enter")
            expect(chat.answers).to_have_text("Hello.")
            expect(chat.page.locator("#loading")).to_be_hidden()
            chat.wait_for_reply()
            chat.reload()
            expect(chat.page.get_by_role("heading", level=1)).to_have_text("miniature")
            assert chat.page.evaluate("localStorage.length") == 0


def test_a_phone_over_plain_http_can_chat_copy_and_scroll(browser, client, script):
    code = "\n".join(["x" * 100] + ["y"] * 50)
    script.write(f"```\n{code}\n```\n\n|{'wide|' * 20}\n|{'-|' * 20}\n\n{'z' * 100}", after_release="\n\nThe end.")
    with browser.new_context(viewport={"width": 360, "height": 640}, is_mobile=True, has_touch=True) as context:
        context.add_init_script(PLAIN_HTTP)
        window = Window(context)
        chat = window.open(client)
        chat.send("Code")
        expect(chat.draft).to_have_value("Code\n")
        chat.button("Send").tap()
        expect(chat.page.get_by_text("z" * 100)).to_be_in_viewport()
        scroller = chat.page.locator("#scroller")
        assert scroller.evaluate("(scroller) => scroller.scrollWidth === scroller.clientWidth")

        # The page stops following the reply once the user scrolls up.
        scroller.evaluate("(scroller) => scroller.scrollTo(0, 0)")
        expect(chat.button("Go to the latest message")).to_be_visible()
        script.release()
        chat.wait_for_reply()
        expect(chat.questions).to_be_in_viewport()

        chat.button("Copy code").tap()
        chat.draft.press("ControlOrMeta+V")
        expect(chat.draft).to_have_value(code)

        expect(chat.titles).to_be_hidden()
        chat.button("Conversations").tap()
        chat.new_chat()
        expect(chat.titles).to_be_hidden()
    window.check()
