"""The engine's own thread serves callers in any mode of torch, and keeps nothing of theirs alive."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ling_edge
from ling_edge.engine import thread
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Usage
from ling_edge.runtime.devices import release_gpu_memory


def test_a_model_can_be_loaded_and_used_in_inference_mode(quantized):
    folder = quantized("miniature")
    with torch.inference_mode():
        model = ling_edge.load(folder)
        assert model.chat("What is 2 + 3?", think=False, temperature=0).content == "2 + 3 = 5."
        assert model.chat("Hello", think=False, schema={"const": 5}).content == "5"


def test_two_first_callers_get_the_same_thread(monkeypatch):
    both = threading.Barrier(2)
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(thread, "_started", [])
        patch.setattr(thread, "EngineThread", lambda: [both.wait(60)])
        first, second = pool.map(lambda _: thread.engine_thread(), range(2))
    assert first is second


def test_an_engine_whose_generation_failed_is_gone_before_free_memory_is_measured(miniature, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    def refill_slowly(_):
        threading.Event().wait(0.05)

    monkeypatch.setattr("ling_edge.engine.passes.Passes.score", run_out)
    monkeypatch.setattr("ling_edge.engine.cache.spares.Spares.refill", refill_slowly)
    engine = Engine(miniature.engine.model, 16)
    pool = weakref.ref(engine.pool)
    with pytest.raises(torch.OutOfMemoryError):
        list(engine.generate([1], Sampling(), (), Usage()))
    del engine
    release_gpu_memory()
    assert pool() is None


def test_a_prompt_that_is_cancelled_in_a_chunk_frees_that_without_a_collection(miniature):
    engine = miniature.engine
    chunks = []
    run = engine.prefiller.run

    def cancel_after_a_block(chunk, memory):
        run(chunk, memory)
        chunks.append(weakref.ref(chunk))
        replies.clear()

    engine.prefiller.run = cancel_after_a_block
    replies = []
    gc.disable()
    try:
        engine.call(lambda: replies.append(engine.generate([1] * 100, Sampling(), (), Usage())))
        for _ in range(2):
            thread.engine_thread().drain()
        assert [chunk() for chunk in chunks] == [None]
    finally:
        gc.enable()


def test_a_pass_that_runs_out_of_memory_frees_its_buffers_while_its_error_lives(miniature, monkeypatch):
    buffers = []

    def run_out(*_):
        buffer = torch.empty(1)
        buffers.append(weakref.ref(buffer))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(miniature.engine.model, "forward", run_out)
    with pytest.raises(torch.OutOfMemoryError) as failure:
        miniature.chat("Hello")
    assert failure.traceback[-1].name == "run_out"
    assert [buffer() for buffer in buffers] == [None]
