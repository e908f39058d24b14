"""A fault is planted in each mechanism of offloading, and the self-check must name it."""

import pytest
import torch

pytest.importorskip("triton")

from ling_edge.engine.decoder import Decoder
from ling_edge.engine.passes import Passes
from ling_edge.kernels.cuda import cache as cache_kernels
from ling_edge.model.batch import Batch
from ling_edge.offload.host import stages
from ling_edge.offload.streamer import Streamer
from ling_edge.progress import no_progress
from ling_edge.runtime import self_check
from ling_edge.runtime.startup import checked
from tests.support.backends import ON_GPU
from tests.support.hostile_triton import HostileBackend
from tests.support.offloaded import narrow_model, offloaded_engine

pytestmark = pytest.mark.slow


@pytest.fixture
def only(monkeypatch):
    """Leaves out the checks that a test is not about, since each takes the interpreter seconds."""

    def keep(*wanted):
        for name in ("_attention", "_router", "_feed_forward", "_head"):
            monkeypatch.setattr(self_check, name, lambda *_: ())
        monkeypatch.setattr(self_check, "_draws", lambda *_: 0)
        if "worker" not in wanted:
            monkeypatch.setattr(self_check, "check_worker", lambda *_: ())
        if "prefill" not in wanted:
            monkeypatch.setattr(self_check.offload_check, "prefill_errors", lambda *_: ())
        if "decode" not in wanted:
            monkeypatch.setattr(self_check, "_decode_loop", lambda engine, between: between() or 0)
        if "batch" not in wanted:
            monkeypatch.setattr(self_check, "_batched_graphs", lambda *_: 0)

    return keep


def engine_for(pinning, backend=None, cached=20):
    engine = offloaded_engine(narrow_model(), pinning, cached=cached, lent=4, backend=backend)
    engine.decoder._runs_ahead = True
    engine.prefiller.chunk = 256 if ON_GPU else 24
    return engine


def failures(engine):
    return {check.name for check in self_check.check_kernels(engine, narrow_model()) if not check.passed}


@pytest.mark.parametrize("pinning", ["written back", "files"])
def test_right_offloading_passes_and_its_graphs_do_miss(only, monkeypatch, pinning):
    only("worker", "prefill", "decode")
    engine = engine_for(pinning)
    (cache,) = engine.model.offload.caches
    score = Passes.score
    commit = Passes.commit
    committed = []
    changed = []

    def watched(*arguments):
        before = cache.slots.clone()
        scored = score(*arguments)
        changed.append(not torch.equal(cache.slots, before))
        return scored

    monkeypatch.setattr(Passes, "score", watched)
    monkeypatch.setattr(Passes, "commit", lambda *given: committed.append(given[2][0].kept) or commit(*given))
    assert not failures(engine)
    assert any(changed)
    assert committed == [2]
    assert engine.model.offload.cpu_share.possible


class FaultyInGraphs(HostileBackend):
    """Its plain launches are right. In a graph, `fill` takes each host slot's neighbour."""

    recording = False
    rolled = None

    def record(self, work):
        def faulty():
            self.recording = True
            work()
            self.recording = False

        return super().record(faulty)

    def launch(self, kernel, grid, *arguments, **settings):
        if kernel is cache_kernels.fill and self.recording:
            jobs, addresses, *others = arguments
            arguments = (jobs, addresses.roll(1), *others)
        super().launch(kernel, grid, *arguments, **settings)


def test_a_graph_that_fetches_wrongly_is_caught(only):
    only("decode")
    engine = engine_for("written back", FaultyInGraphs(wide_blocks=True))
    assert failures(engine) == {"decode loop", "slots after the decode loop"}


def test_a_step_that_is_queued_ahead_on_a_stale_token_is_caught(only, monkeypatch):
    only("decode")
    launch = Decoder._launch
    monkeypatch.setattr(Decoder, "_launch", lambda *given, tokens_are_set=False: launch(*given))
    assert failures(engine_for("pinned")) == {"decode loop"}


def test_a_draft_that_is_not_committed_is_caught(only, monkeypatch):
    only("decode")
    commit = Passes.commit
    monkeypatch.setattr(
        Passes, "commit", lambda passes, scored, rows: commit(passes, scored, [rows[0]._replace(kept=1)])
    )
    assert failures(engine_for("pinned")) == {"decode loop"}


def test_a_batch_whose_rows_reach_the_wrong_slots_is_caught(only, monkeypatch):
    only("batch")
    engine = engine_for("pinned")
    assert not failures(engine)
    arrange = Batch.arrange

    def in_one_slot(batch, rows, **options):
        arrange(batch, [each._replace(slot=0) for each in rows], **options)

    monkeypatch.setattr(Batch, "arrange", in_one_slot)
    assert failures(engine) == {"batched graphs"}


def test_a_borrowed_slot_that_is_not_filled_again_is_caught(only, monkeypatch):
    only("prefill")
    fill = Streamer._fill
    filled = set()

    def only_once(streamer, buffer, batch):
        stale = streamer.cache.pool.clone()
        fill(streamer, buffer, batch)
        if id(buffer) in filled:
            streamer.cache.streams.synchronize()
            streamer.cache.pool.copy_(stale)
        streamer.cache.streams.synchronize()
        filled.add(id(buffer))

    monkeypatch.setattr(Streamer, "_fill", only_once)
    assert failures(engine_for("pinned")) == {"prefill through borrowed slots"}


def test_an_expert_that_is_lost_in_making_way_for_the_buffers_is_caught(only, monkeypatch):
    only("prefill")
    move = Streamer._move_to_the_end

    def only_in_the_table(streamer, keys):
        records = streamer.cache.pool.clone()
        move(streamer, keys)
        streamer.cache.pool.copy_(records)

    monkeypatch.setattr(Streamer, "_move_to_the_end", only_in_the_table)
    assert "slots after a prefill" in failures(engine_for("pinned", cached=44))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the slot holds a buffer's poison
def test_a_slot_that_is_not_restored_is_caught(only, monkeypatch):
    only("prefill")
    engine = engine_for("pinned")
    (cache,) = engine.model.offload.caches
    reload = cache.reload
    monkeypatch.setattr(cache, "reload", lambda keys: reload(keys[1:]))
    assert "slots after a prefill" in failures(engine)


def test_wrong_staging_is_turned_off_with_a_notice_and_the_cache_put_right(only, monkeypatch):
    only("worker")
    add_staging = stages.add_staging
    monkeypatch.setattr(stages, "add_staging", lambda *given: add_staging(*given[:3], given[3][:, :-16384]))
    engine = engine_for("files")
    notices = []
    checked(engine, narrow_model(), "a card", no_progress, notices.append)
    (cache,) = engine.model.offload.caches
    assert len(notices) == 1 and "staged by the CPU" in notices[0] and "slower" in notices[0]
    assert engine.model.needs_host
    engine.model.settle()
    assert not cache.misplaced(list(range(cache.group.experts)))


def test_wrong_results_from_the_worker_are_turned_off_at_every_start(only, monkeypatch):
    only("worker")
    add_experts = stages.add_experts
    monkeypatch.setattr(stages, "add_experts", lambda *given: add_experts(*given[:3], 0.01, given[4]))
    for _ in range(2):
        engine = engine_for("pinned")
        monkeypatch.setattr(engine, "warm_up", lambda: None)
        notices = []
        checked(engine, narrow_model(), "a card", no_progress, notices.append)
        assert len(notices) == 1 and "computed by the CPU" in notices[0]
        assert not engine.model.offload.cpu_share.possible
        assert engine.model.offload.handoff
