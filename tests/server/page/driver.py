"""Drives the chat page as a user would, and decides what the model writes."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

from tests.support.waiting import PATIENCE


class Script:
    """This makes the scripted engine write a text, and can hold it in the middle."""

    def __init__(self, model, engine, monkeypatch):
        self._model = model
        self._engine = engine
        self._held_after = None
        generate = engine.generate

        def generate_and_hold(*arguments):
            for count, token in enumerate(generate(*arguments), 1):
                if count == self._held_after:
                    engine.gate.clear()
                yield token

        monkeypatch.setattr(engine, "generate", generate_and_hold)
        self.write("Hello.")

    def write(self, answer, *, reasoning="", after_release=""):
        """The engine waits for `release` before it writes `after_release`."""
        first = self._model.encode(f"{reasoning}</think>{answer}")
        self._engine.script = first + self._model.encode(after_release)
        self._held_after = len(first) if after_release else None

    def release(self):
        self._engine.gate.set()


class Window:
    """A browser window has tabs that share their storage. It notes whatever no test should cause."""

    def __init__(self, context):
        self.context = context
        self.faults = []
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda error: self.faults.append(error.error))
        context.on("console", self._note_violation)
        context.on("request", self._note_outside_request)

    def open(self, client, address=""):
        page = self.context.new_page()
        page.goto(address or f"http://127.0.0.1:{client.port}/")
        return Chat(page)

    def check(self):
        assert not self.faults

    def _note_violation(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def _note_outside_request(self, request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            self.faults.append(request.url)


class Chat:
    """This is one tab. `requests` has the bodies of the chat completions that it has asked for."""

    def __init__(self, page):
        self.page = page
        self.requests = []
        self.draft = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.locator(".question .text")
        self.answers = page.locator(".answer")
        self.titles = page.locator("#conversations a")
        page.on("request", self._note_request)
        self._wait_for_start()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.draft.fill(text)
        self.draft.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait_for_reply()

    def wait_for_reply(self):
        self.page.wait_for_selector("#send")

    def new_chat(self):
        self.page.get_by_role("link", name="New chat").click()
        expect(self.questions).to_have_count(0)

    def delete(self, title):
        self.button(f"Delete {title}").click()
        self.button("Delete").click()

    def reload(self):
        # A read waits for the writes that were begun before it.
        self.page.evaluate("import('/page/state/database.js').then((database) => database.readMessages())")
        self.page.reload()
        self._wait_for_start()

    def sent_texts(self):
        return [message["content"] for message in self.requests[-1]["messages"]]

    def _wait_for_start(self):
        self.page.evaluate("import('/page/main.js').then(() => {})")

    def _note_request(self, request):
        if request.url.endswith("/v1/chat/completions"):
            self.requests.append(request.post_data_json)
