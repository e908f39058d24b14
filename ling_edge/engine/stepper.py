"""Lets a caller choose each token of a batch itself, from the logits, while the engine runs its usual passes."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ling_edge.engine.loop import Loop
from ling_edge.engine.sampling import Sampling
from ling_edge.engine.sequence import Drawn, Ended, Extras, Sequence, Tokens
from ling_edge.engine.thread import engine_thread


class Stepper:
    """A stepper runs a batch of sequences that pause after each draw, until the caller has replaced that token.

    A sequence's last token has not entered its state yet, so replacing it costs nothing. Close a stepper after use.
    """

    def __init__(self, loop: Loop, prompts: list[Tokens], limits: list[int], vocabulary: int) -> None:
        self._loop = loop
        self._thread = engine_thread()
        self.logits = torch.zeros(len(prompts), vocabulary)  # of the rows that `wait` has returned
        self._running: dict[int, Sequence] = {}
        for row, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
            extras = Extras(on_logits=partial(_keep, self.logits[row]), lead=1, stepped=True)
            self._running[row] = Sequence(prompt, Sampling(temperature=0), (), limit, extras, exact=False)
        for sequence in self._running.values():
            self._thread.post(partial(loop.add, sequence))

    def wait(self) -> list[int]:
        """Waits for the next logits, and returns the rows that have them. The other rows have ended."""
        for row, sequence in list(self._running.items()):
            update = None
            while not isinstance(update, Drawn | Ended):
                update = self._thread.receive(sequence.updates)
            if isinstance(update, Ended):
                if update.error:
                    raise update.error
                del self._running[row]
        return list(self._running)

    def advance(self, tokens: Mapping[int, int]) -> None:
        """Continues those rows with their tokens, in one pass, and ends the others."""
        ending = [self._running.pop(row) for row in self._running.keys() - tokens.keys()]
        continuing = [(self._running[row], token) for row, token in tokens.items()]

        def job() -> None:
            for sequence in ending:
                self._loop.cancel(sequence)
            for sequence, token in continuing:
                sequence.tokens[-1] = token
                sequence.taken += 1
            self._loop.wake()

        self._thread.post(job)

    def close(self) -> None:
        self.advance({})


def _keep(destination: Tensor, logits: Tensor, _: list[int]) -> None:
    with torch.inference_mode():  # in which the caller may have made the destination
        destination.copy_(logits[0])
