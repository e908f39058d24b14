"""Finding role markers in text, and decoding tokens one by one."""

import time

from hypothesis import given
from hypothesis import strategies as st

import ling_edge
from ling_edge.chat.vocabulary import TextDecoder, Vocabulary
from tests.chat.scripts import FILES, encode


def test_searching_for_markers_costs_far_less_than_tokenizing():
    vocabulary = Vocabulary(ling_edge.MINIATURE / "tokenizer.json")
    text = "ab c" * 100_000

    def seconds(work):
        started = time.thread_time()
        work(text)
        return time.thread_time() - started

    assert min(seconds(vocabulary.quote) for _ in range(3)) < seconds(vocabulary.tokenizer.encode) / 3


STRAY_BYTES = st.lists(st.sampled_from(encode("a龘🦊\ufffd", bytewise=True)))


@given(st.lists(STRAY_BYTES | st.text("龘🦊\ufffd").map(encode)))
def test_tokens_decode_one_by_one_as_they_do_together_and_few_are_held(runs):
    tokens = [token for run in runs for token in run]
    decoder = TextDecoder(FILES.vocabulary.tokenizer)
    text = ""
    for token in tokens:
        text += decoder.take(token)
        assert len(decoder.held) < 8
    assert text + decoder.flush() == FILES.vocabulary.tokenizer.decode(tokens)
