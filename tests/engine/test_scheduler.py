"""The scheduler and its memory, on a runner that checks every sequence's pages and state in every pass."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ling_edge.engine.cache.prefix_cache import MOST_SNAPSHOTS
from ling_edge.engine.scheduler import Scheduler
from ling_edge.kernels.interface import PAGE
from tests.engine.fake_runner import BLOCKS, CHUNK, FakeRunner, digest

CONTEXT = 6 * PAGE
# Which earlier text a prompt goes on from, where it cuts that, its new tokens and its reply's.
REQUEST = st.tuples(st.integers(0, 9), st.floats(0, 1.5), st.sampled_from([0, 1, 63, 64, 150]), st.integers(1, 90))
FATE = st.sampled_from(["stays", "stays", "stays", "leaves", "stalls"])
ARRIVALS = st.lists(st.tuples(REQUEST, FATE, st.integers(0, 12)), min_size=3, max_size=10)


def solo(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(digest(tokens))
    return tokens


@pytest.mark.parametrize("on_host", [True, False])
@given(ARRIVALS, st.integers(0, 6), st.integers(1, 4), st.sampled_from([0, 4000, 10**9]))
def test_whatever_comes_and_goes_each_request_gets_its_own_reply(on_host, arrivals, more_pages, slots, budget):
    runner = FakeRunner(CONTEXT // PAGE + 3 + more_pages, slots, on_host, budget)
    texts = [[1]]
    staying = []
    for number, ((earlier, cut, more, limit), fate, steps) in enumerate(arrivals):
        text = texts[earlier % len(texts)]
        prompt = (text[: max(1, round(cut * len(text)))] + [number] * more)[: CONTEXT - limit]
        lead = {"lead": 3} if fate == "stalls" else {}
        sequence = runner.add(prompt, limit, boundaries=range(20, len(prompt), 70), **lead)
        texts.append(solo(prompt, limit))
        for _ in range(steps):
            runner.step()
        if fate == "leaves":
            runner.scheduler.remove(sequence)
        else:
            staying.append((sequence, texts[-1], fate))
    runner.finish()
    assert all(sequence.ended for sequence, _, fate in staying if fate == "stays")
    for sequence, _, _ in staying:
        sequence.taken = sequence.limit
    runner.finish()
    assert [(each.tokens.tolist(), each.error) for each, _, _ in staying] == [(text, None) for _, text, _ in staying]
    runner.memory.prefix_cache.clear()
    assert len(runner.memory.allocator.free) == runner.pool.pages
    assert runner.memory.allocator.swapped == 0


@pytest.mark.parametrize(("length", "limit"), [(1000, 1), (10, 60)])
@given(st.integers(1, 300), st.integers(1, 20))
def test_an_endless_flood_of_later_requests_starves_nobody(length, limit, flood_length, flood_limit):
    runner = FakeRunner(pages=20, slots=3)
    runner.add([0] * 300, 30)
    awaited = runner.add([1] * length, limit)
    for number in range(2, 1000):
        if len(runner.scheduler.waiting) < 3:
            runner.add([number] * flood_length, flood_limit)
        runner.step()
        if awaited.ended:
            break
    assert awaited.finish == "length"


@pytest.mark.parametrize("on_host", [True, False])
def test_when_pages_run_out_the_newest_is_set_aside_and_a_gpu_reads_nothing_twice(on_host):
    runner = FakeRunner(pages=8, on_host=on_host, budget=0)
    first, second = (runner.add([number] * 10, 400) for number in (1, 2))
    while not first.ended:
        runner.step()
    assert 100 < second.generated < 300
    runner.finish()
    assert second.tokens.tolist() == solo([2] * 10, 400)
    assert (runner.read_tokens > 20) == on_host


@pytest.mark.parametrize("own", [0, 1, 30])
@pytest.mark.parametrize("shared", [130, 3 * CHUNK, 3 * CHUNK + 5, 777])
def test_a_prefix_of_requests_that_arrive_together_is_read_once(shared, own):
    runner = FakeRunner()
    for number in range(4):
        runner.add([9] * shared + [number] * own, 40)
    runner.finish()
    assert runner.read_tokens <= shared + 4 * own + (3 * 15 if own else 0)
    assert max(runner.batch_sizes) == 4


def test_requests_with_other_salts_share_nothing():
    runner = FakeRunner()
    for salt in "ab":
        runner.add([9] * 300, 2, cache_salt=salt)
    runner.finish()
    assert runner.read_tokens == 600


def test_a_short_request_gets_in_after_one_block_of_a_long_prompt_and_then_half_of_the_time():
    runner = FakeRunner()
    long = runner.add([1] * 5000, 1)
    runner.step()
    short = runner.add([2] * 20, 101)
    for _ in range(BLOCKS):
        runner.step()
    assert short.generated == 1
    started = runner.seconds
    while not short.ended:
        runner.step()
    assert runner.seconds - started == pytest.approx(20, abs=2)
    assert not long.ended


def test_the_count_of_snapshots_is_bounded_however_small_they_are():
    runner = FakeRunner(pages=2 * MOST_SNAPSHOTS)
    for number in range(MOST_SNAPSHOTS + 5):
        runner.add([number], 1)
    runner.finish()
    assert len(runner.memory.prefix_cache.snapshots) == MOST_SNAPSHOTS


def test_parallel_caps_the_batch():
    runner = FakeRunner()
    runner.scheduler.parallel = 2
    for number in range(4):
        runner.add([number], 50)
    runner.finish()
    assert max(runner.batch_sizes) == 2


def test_prompts_that_branch_off_everywhere_take_few_snapshots_in_one_chunk():
    runner = FakeRunner()
    scheduler = Scheduler(runner.memory, lambda position: 1000)
    runner.scheduler = scheduler
    for shared in [1000, *range(200, 900, 20), 640, 640]:
        runner.add([9] * shared + [1], 1)
    marks = scheduler.schedule().marks
    assert 640 in marks and len(marks) <= 4
    runner.finish()
