"""Runs `ling-edge serve`, with the tokens of each reply forced by a script.

    python -m tools.agents.scripted_server SCRIPT RECORD [the arguments of serve]

Everything else is real: the adapters, the history, the model's passes, the prefix cache and the parser. SCRIPT is a
JSON list of steps, and is read anew for each request. RECORD gets a JSON line for each reply that the script supplied.
"""

import json
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import ling_edge
from ling_edge.chat.files import END_OF_TURN
from ling_edge.chat.vocabulary import Vocabulary
from ling_edge.cli.main import main
from ling_edge.engine.engine import Engine
from ling_edge.engine.sampling import Guide, Sampling
from ling_edge.engine.sequence import Extras, Usage
from ling_edge.progress import Progress
from tools.agents.task import Step

_VOCABULARY = Vocabulary(ling_edge.MINIATURE / "tokenizer.json")
_ASIDE = "</think>Mending a sum"  # the reply to a request that offers no tools, such as one for a title
_generate = Engine.generate


class ForcedTokens:
    """This guide allows only the script's next token. It counts those that the request's own guide forbids."""

    def __init__(self, tokens: list[int], vocabulary: int, own: Guide | None) -> None:
        self._tokens = tokens
        self._vocabulary = vocabulary
        self._own = own
        self._place = 0
        self.conflicts = 0

    def forbidden(self) -> Tensor:
        mask = torch.ones(self._vocabulary, dtype=torch.bool)
        mask[self._tokens[min(self._place, len(self._tokens) - 1)]] = False
        return mask

    def accept(self, token: int) -> None:
        self._place += 1
        if self._own is None or self._place > len(self._tokens):
            return
        mask = self._own.forbidden()
        if mask is not None and mask[token]:
            self.conflicts += 1
            self._own = None
        else:
            self._own.accept(token)


def serve(script: Path, record: Path) -> None:
    def generate(
        engine: Engine,
        prompt: Iterable[int],
        sampling: Sampling,
        stops: Collection[int],
        usage: Usage,
        progress: Progress,
        extras: Extras,
    ) -> Iterator[int]:
        tokens = list(prompt)
        text = "".join(_VOCABULARY.decode(tokens))
        if "<role>" not in text:  # raw text is left to the model
            yield from _generate(engine, tokens, sampling, stops, usage, progress, extras)
            return
        steps = [Step(*step) for step in json.loads(script.read_text())]
        turn = min(text.count("<role>ASSISTANT</role>"), len(steps)) - 1
        in_task = "<tools>" in text
        reply = _VOCABULARY.encode((steps[turn].reply if in_task else _ASIDE) + END_OF_TURN)
        guide = ForcedTokens(reply, engine.architecture.vocabulary, extras.guide)
        try:
            yield from _generate(engine, tokens, sampling, stops, usage, progress, extras._replace(guide=guide))
        finally:
            if in_task:
                entry = {
                    "prompt": usage.prompt_tokens,
                    "cached": usage.cached_tokens,
                    "written": usage.new_tokens,
                    "sound": steps[turn].evidence in text and not guide.conflicts,
                }
                with record.open("a") as file:
                    print(json.dumps(entry), file=file)

    with patch.object(Engine, "generate", generate):
        main()


if __name__ == "__main__":
    paths = map(Path, sys.argv[1:3])
    sys.argv[1:3] = ["serve"]
    serve(*paths)
