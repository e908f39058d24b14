"""Draws the sequences that calibration reads, evenly from the whole of a text."""

import random
import re
from pathlib import Path

from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.progress import Notify, no_notices
from ling_edge.quant.calibration.corpus import Document, encode_documents, read_documents, read_domains

DEFAULT_FOLDER = Path(__file__).parent / "texts"
_SEQUENCE_TOKENS = 2048
_SURVEYED = 16  # times the budget: as much of a large file as is tokenized
_PIECE = re.compile(r".{1,2000}\Z|.{1000,2000}\n|.{2000}", re.DOTALL)  # about 500 tokens, in whole lines if it can


def token_budget(experts: int) -> int:
    """With eight routes a token, an expert of average popularity then sees all that it can use."""
    return 512 * max(experts, 64)


def read_calibration(path: Path | None, budget: int = 1 << 18, notify: Notify = no_notices) -> list[Document]:
    """The user's file or the default text, in pieces, shuffled the same way every time."""
    if path and path.suffix.lower() == ".json":
        raise LingEdgeError(
            f"{path} could be conversations or plain text. Give one conversation a line in a file whose name ends in "
            ".jsonl, or rename it to .txt."
        )
    domains = [read_documents(path)] if path else read_domains(DEFAULT_FOLDER).values()
    pieces: list[Document] = []
    for document in (document for documents in domains for document in documents):
        pieces += _PIECE.findall(document) if isinstance(document, str) else [document]
    random.Random(0).shuffle(pieces)
    return pieces


def draw_sequences(pieces: list[Document], files: ChatFiles, budget: int, context: int) -> list[list[int]]:
    """Each conversation gives one of its windows, chosen at random, before any gives a second."""
    length = min(_SEQUENCE_TOKENS, context)
    chance = random.Random(0)
    ranked = list[tuple[int, list[int]]]()
    for piece, tokens in zip(pieces, encode_documents(pieces, files, _SURVEYED * budget), strict=False):
        windows = [tokens[start : start + length] for start in range(0, len(tokens), length)]
        ranks = [0] * len(windows) if isinstance(piece, str) else chance.sample(range(len(windows)), len(windows))
        ranked += zip(ranks, windows, strict=True)
    sequences = []
    for _, window in sorted(ranked, key=lambda pair: pair[0]):
        if budget > 0:
            sequences.append(window[:budget])
        budget -= len(window)
    if not sequences:
        raise LingEdgeError("The calibration text has no tokens. Give a file that holds some text.")
    return sequences
