"""The engine's loop, on its thread. A step is to schedule some work, to run it, and to record the result."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import torch

from ling_edge.engine.decoder import Decoder
from ling_edge.engine.prefill import Prefiller
from ling_edge.engine.scheduler import Chunk, Scheduler, Work
from ling_edge.engine.sequence import Ended, Sequence
from ling_edge.engine.thread import engine_thread
from ling_edge.errors import DamagedModel
from ling_edge.model.ling import Ling
from ling_edge.offload.host.mailbox import Stalled


class Loop:
    """The loop posts its own next step while there is work, so that new sequences and other jobs get in between."""

    def __init__(self, model: Ling, scheduler: Scheduler, prefiller: Prefiller, decoder: Decoder) -> None:
        self._model = model
        self.scheduler = scheduler
        self._prefiller = prefiller
        self._decoder = decoder
        self._busy = False
        self._has_decoded = False
        self._torch_threads = 0

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)
        self._guarded(self._model.check_files)
        self.wake()

    def cancel(self, sequence: Sequence) -> None:
        self._guarded(lambda: self.scheduler.remove(sequence))
        self._guarded(self._report)
        self.wake()

    def wake(self) -> None:
        if not self._busy:
            self._busy = True
            self._torch_threads = torch.get_num_threads()  # the CPU backend lowers this while other programs are busy
            engine_thread().post(self._turn)

    def fail_all(self, error: BaseException) -> None:
        """Ends every sequence, and forgets every state, after an error that may have spoilt any of them."""
        scheduler = self.scheduler
        for sequence in scheduler.waiting + scheduler.running:
            sequence.unsent.clear()
            sequence.error = error
        scheduler.reset()
        self._report()

    def _turn(self) -> None:
        self._busy = False
        self._guarded(self._step)
        if self._busy:
            engine_thread().post(self._turn)
        else:
            self._guarded(self._rest)

    def _step(self) -> None:
        scheduler = self.scheduler
        work = self._decoder.queued_batch() or scheduler.schedule()
        self._report()
        if work is None:
            return
        self._busy = True
        started = time.perf_counter()
        sequences = [work.sequence] if isinstance(work, Chunk) else work
        try:
            self._run(work)
        except (Stalled, DamagedModel):
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the pass's buffers, which the next pass needs
            for sequence in sequences:
                sequence.error = error
        seconds = time.perf_counter() - started
        self._model.check_files(only_if_due=not any(each.ended for each in sequences))
        for sequence in sequences:  # before the snapshots, which take a while
            sequence.send()
        scheduler.record(work, seconds)
        self._report()

    def _run(self, work: Work) -> None:
        if isinstance(work, Chunk):
            self._prefiller.run(work, self.scheduler.memory)
            if work.done and work.end == len(work.sequence.tokens):
                work.sequence.report_reading()
                self._decoder.draw_first(work.sequence)
        else:
            self._has_decoded = True
            self._decoder.run(work, self._decoder.runs_ahead and self.scheduler.would_repeat(work))

    def _report(self) -> None:
        scheduler = self.scheduler
        has_work = not all(each.paused for each in scheduler.running)
        if scheduler.ended and self._has_decoded and self._model.offload and not has_work:
            self._has_decoded = False
            with suppress(RuntimeError):  # a GPU that has failed
                self._model.offload.save_usage()
        for sequence in scheduler.ended:
            sequence.unsent.append(Ended(sequence.error))
        for sequence in scheduler.running + scheduler.ended:
            sequence.send()
        scheduler.ended.clear()

    def _rest(self) -> None:
        if torch.get_num_threads() != self._torch_threads:
            torch.set_num_threads(self._torch_threads)
        self.scheduler.memory.spares.refill()

    def _guarded(self, work: Callable[[], object]) -> None:
        """An error that no single sequence is to blame for must reach every caller, or they would wait for ever."""
        try:
            with torch.cuda.device_of(self.scheduler.memory.pool.states):  # each thread has its own current GPU
                work()
        except BaseException as error:
            try:
                self._model.check_files()  # which may know the cause
            except DamagedModel as damage:
                self.fail_all(damage)
            else:
                self.fail_all(error)
