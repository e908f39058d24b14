"""Sequences that run together get the replies that they get alone, and none is harmed by another."""

import gc
import math
import weakref

import pytest
import torch

from ling_edge.engine.engine import Engine
from ling_edge.engine.passes import Passes
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Extras, NotFinite, Usage
from ling_edge.format.folder import ModelFolder
from ling_edge.model.ling import Ling
from tests.support.backends import ON_GPU, make_backend
from tests.support.scripted_drafts import Scripted

SETTINGS = [
    dict(temperature=1),
    dict(temperature=0),
    dict(top_k=0, frequency_penalty=1.5),
    dict(top_k=40, logit_bias={5: 3}),
    dict(repetition_penalty=1.3, min_p=0.1),
]
PROMPTS = [list(range(number, number + length)) for number, length in enumerate([3, 70, 20, 1, 60, 9, 9, 33, 5, 2])]


class Odd:
    """This guide leaves three tokens free, and then allows odd ones for three tokens."""

    def __init__(self):
        self._count = 0

    def forbidden(self):
        return torch.arange(2304) % 2 == 0 if self._count % 6 >= 3 else None

    def accept(self, token):
        self._count += 1


@pytest.fixture(scope="module")
def model(quantized):
    return Ling(ModelFolder(quantized("short-flash")), make_backend("cpu"), mtp=True)


@pytest.fixture
def sizes(monkeypatch):
    """Notes how many sequences each decode pass has."""
    noted = []
    score = Passes.score
    monkeypatch.setattr(Passes, "score", lambda *given: noted.append(len(given[1])) or score(*given))
    return noted


def start(engine, number, count=40, **extras):
    sampling = Sampling(**SETTINGS[number % len(SETTINGS)], seed=number, max_tokens=count)
    extras = Extras(**{"guide": Odd() if number % 4 == 0 else None, "lead": math.inf} | extras)
    return engine.generate(PROMPTS[number], sampling, (), Usage(), extras=extras)


def together(engine, numbers, count=40):
    """Starts them all before the engine's next step, and has it read every prompt before it decodes."""
    record = engine.scheduler.record
    engine.scheduler.record = lambda work, seconds: record(work, float(isinstance(work, list)))
    return engine.call(lambda: [start(engine, number, count) for number in numbers])


def alone(model, numbers, count=40):
    engine = Engine(model, 128)
    engine.decoder.drafter = None
    return [list(start(engine, number, count)) for number in numbers]


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("pool_tokens", [None, 128])
def test_seeded_replies_are_the_same_in_any_company(model, sizes, pool_tokens, runs_ahead):
    numbers = range(len(PROMPTS))
    expected = alone(model, numbers)
    engine = Engine(model, 128, pool_tokens=pool_tokens, runs_ahead=runs_ahead)
    assert list(map(list, together(engine, numbers))) == expected
    assert max(sizes) == 8 if pool_tokens is None else 1 < max(sizes) < 8


@pytest.mark.parametrize("drafting", [0, 1, 2])
def test_a_draft_in_a_batch_changes_no_reply(model, drafting):
    expected = alone(model, range(3))
    engine = Engine(model, 128)
    engine.decoder.drafter = Scripted(PROMPTS[drafting] + expected[drafting])
    accepted = []
    engine.decoder.drafter.judge = lambda draft, count: accepted.append(count)
    assert list(map(list, together(engine, range(3)))) == expected
    assert 0 in accepted and max(accepted) > 1


@pytest.mark.slow
def test_a_batch_on_the_cuda_kernels(quantized, sizes):
    model = Ling(ModelFolder(quantized("short-flash")), make_backend("triton", wide_blocks=True), mtp=ON_GPU)
    model.pin_embedding()  # or a GPU would record no graphs
    numbers, count = (range(len(PROMPTS)), 40) if ON_GPU else ((0, 3), 3)
    expected = alone(model, numbers, count)
    assert list(map(list, together(Engine(model, 128, pool_tokens=1024), numbers, count))) == expected
    assert max(sizes) > 1


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("fault", ["NaN", "its guide", "its callback", "it is closed"])
def test_a_fault_in_one_sequence_never_touches_another(model, fault, runs_ahead):
    engine = Engine(model, 128, runs_ahead=runs_ahead)

    class Faulty(Odd):
        def accept(self, token):
            super().accept(token)
            if self._count == 5 and fault == "NaN":
                (victim,) = (each for each in engine.scheduler.running if each.extras.guide is self)
                engine.pool.states[victim.slot] = torch.nan
            if self._count == 5 and fault == "its guide":
                raise ValueError

    def on_logits(logits, tokens):
        if logits.numel() and len(engine.scheduler.running) == 3:
            raise ValueError

    extras = {"on_logits": on_logits} if fault == "its callback" else {"guide": Faulty()}
    faulty, *others = engine.call(lambda: [start(engine, 5, 100, **extras), start(engine, 1), start(engine, 2)])
    if fault == "it is closed":
        next(faulty)
        faulty.close()
    else:
        with pytest.raises(NotFinite if fault == "NaN" else ValueError):
            list(faulty)
    assert [*map(list, others), list(start(engine, 5))] == alone(model, [1, 2, 5])
    assert engine.call(lambda: engine.scheduler.memory.allocator.used) == 0


def test_a_reply_that_nobody_reads_pauses_and_gives_its_slot_to_others(model):
    engine = Engine(model, 128, slots=1)
    engine.decoder.drafter = None
    unread = start(engine, 2, lead=4)
    other = list(start(engine, 3))
    (waiting,) = engine.scheduler.waiting
    assert waiting.generated == 4
    assert [list(unread), other] == alone(model, [2, 3])


def test_an_error_outside_a_pass_reaches_every_caller_and_the_engine_goes_on(model, monkeypatch):
    engine = Engine(model, 128)
    monkeypatch.setattr(engine.scheduler.memory, "save", lambda *_: 1 / 0)
    for reply in engine.call(lambda: [start(engine, 2), start(engine, 3)]):
        with pytest.raises(ZeroDivisionError):
            list(reply)
    assert [list(start(engine, 2))] == alone(model, [2])


def test_an_engine_that_is_dropped_frees_its_memory_without_a_collection(model):
    engine = Engine(model, 128)
    unfinished = start(engine, 2, lead=2)
    next(unfinished)
    pool = weakref.ref(engine.pool)
    barrier = Engine(model, 2).call
    gc.disable()
    try:
        del engine, unfinished
        for _ in range(3):
            barrier(tuple)
        assert pool() is None
    finally:
        gc.enable()
