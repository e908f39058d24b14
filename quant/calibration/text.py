"""Draws the sequences that calibration reads, evenly from the whole of a text."""

import heapq
import random
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from pathlib import Path

from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.progress import Notify, no_notices
from ling_edge.quant.calibration.corpus import read_documents, read_domains
from ling_edge.quant.calibration.documents import Document, SkippedRows, encode_documents
from ling_edge.quant.calibration.text_files import cut_pieces

DEFAULT_FOLDER = Path(__file__).parent / "texts"
_SEQUENCE_TOKENS = 2048
_SURVEYED = 16  # times the budget: the most that is tokenized in search of windows from different documents
_SAMPLE_BYTES = 1 << 26  # the most that is kept of a file, which leaves the survey of flash's budget ample room
_SAMPLE_BYTES_PER_TOKEN = 2048  # of a budget that is too small to need all of that
_OBJECT_BYTES = 200  # about what Python adds to each piece and each message


class Sample(list[Document]):
    """A sample is the shuffled pieces of a text. It also has the count of skipped rows, which the template adds to."""

    def __init__(self, pieces: Iterable[Document], skipped: SkippedRows) -> None:
        super().__init__(pieces)
        self.skipped = skipped


def token_budget(experts: int) -> int:
    """With eight routes a token, an expert of average popularity then sees all that it can use."""
    return 512 * max(experts, 64)


def read_calibration(path: Path | None, budget: int = 1 << 18, notify: Notify = no_notices) -> list[Document]:
    """Returns the user's file or the default text in pieces, shuffled the same way every time.

    Of a large file it keeps an even sample that is ample for `budget` tokens. `notify` is told of skipped rows once
    `draw_sequences` knows which of them the template refuses.
    """
    skipped = SkippedRows(notify)
    if path:
        room = min(_SAMPLE_BYTES, _SAMPLE_BYTES_PER_TOKEN * budget)
        pieces = _reservoir(_pieces(read_documents(path, skipped)), room)
    else:
        pieces = list(_pieces(chain.from_iterable(read_domains(DEFAULT_FOLDER).values())))
    random.Random(0).shuffle(pieces)
    return Sample(pieces, skipped)


def draw_sequences(pieces: list[Document], files: ChatFiles, budget: int, context: int) -> list[list[int]]:
    """Returns up to `budget` tokens. Each conversation gives one random window before any gives a second."""
    skipped = pieces.skipped if isinstance(pieces, Sample) else SkippedRows()
    length = min(_SEQUENCE_TOKENS, context)
    chance = random.Random(0)
    ranked = list[tuple[int, list[int]]]()
    first_rank_tokens = 0
    for piece, tokens in encode_documents(pieces, files, skipped, _SURVEYED * budget):
        windows = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        ranks = [0] * len(windows) if isinstance(piece, str) else chance.sample(range(len(windows)), len(windows))
        for rank, window in zip(ranks, windows, strict=True):
            ranked.append((rank, window))
            if rank == 0:
                first_rank_tokens += len(window)
        if first_rank_tokens >= budget:
            break  # no later window could be chosen
    sequences = []
    for _, window in sorted(ranked, key=itemgetter(0)):
        if budget > 0:
            sequences.append(window[:budget])
        budget -= len(window)
    if not sequences and skipped.count:
        raise LingEdgeError(f"The calibration text has no usable row. {skipped}")
    if not sequences:
        raise LingEdgeError("The calibration text has no tokens. Give a file that holds some text.")
    skipped.report()
    return sequences


def _pieces(documents: Iterable[Document]) -> Iterator[Document]:
    for document in documents:
        if isinstance(document, str):
            yield from cut_pieces(document)
        else:
            yield document


def _reservoir(pieces: Iterable[Document], room: int) -> list[Document]:
    """Returns the pieces in their order: all of them, or an even random sample that takes about `room` bytes.

    Each piece draws a priority, and the lowest are dropped. No piece at or below a dropped priority is let in, or
    short pieces would have the better chance.
    """
    chance = random.Random(1)
    kept = list[tuple[float, int, int, Document]]()  # a heap of priority, place, size and piece
    dropped_priority = -1.0
    for place, piece in enumerate(pieces):
        priority = chance.random()
        if priority <= dropped_priority:
            continue
        size = _size(piece)
        heapq.heappush(kept, (priority, place, size, piece))
        room -= size
        while room < 0 and len(kept) > 1:
            dropped_priority, _, freed, _ = heapq.heappop(kept)
            room += freed
    return [piece for _, _, _, piece in sorted(kept, key=itemgetter(1))]


def _size(piece: Document) -> int:
    if isinstance(piece, str):
        return _OBJECT_BYTES + len(piece)
    return _OBJECT_BYTES * (1 + len(piece.messages)) + len(repr(piece.messages)) + len(repr(piece.tools))
