"""The cost of finding role markers in text."""

import time

import ling_edge
from ling_edge.chat.vocabulary import Vocabulary


def test_searching_for_markers_costs_far_less_than_tokenizing():
    vocabulary = Vocabulary(ling_edge.MINIATURE / "tokenizer.json")
    text = "ab c" * 100_000

    def seconds(work):
        started = time.thread_time()
        work(text)
        return time.thread_time() - started

    assert min(seconds(vocabulary.quote) for _ in range(3)) < seconds(vocabulary.tokenizer.encode) / 3
