"""Wherever Ctrl-C lands, later turns are right, on another thread too, which a lock that was left held would block."""

import threading

import pytest

from tests.support.ctrl_c import interrupted

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it lands in finalizers too


def on_another_thread(work):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    return results[0] if results else None


@pytest.mark.parametrize("every", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_in_a_chat(miniature, every):
    def chat():
        return miniature.chat("What is 2 + 3?", think=False, temperature=0).content

    tried = set()
    assert chat() == "2 + 3 = 5."
    while place := interrupted(chat, tried, every):
        assert on_another_thread(chat) == "2 + 3 = 5.", place
    assert len(tried) > 300
