"""The text that a model is measured on, and the sequences that it is cut into."""

from pathlib import Path
from typing import NamedTuple

from ling_edge.chat.files import ChatFiles
from ling_edge.errors import LingEdgeError
from ling_edge.quant.calibration.corpus import Document, encode_documents, read_documents, read_domains

DEFAULT_FOLDER = Path(__file__).parent / "texts"
SEQUENCE_TOKENS = 512


class Text(NamedTuple):
    name: str  # "default", or the name of the user's file
    domains: dict[str, list[Document]]

    @classmethod
    def read(cls, path: Path | None = None) -> "Text":
        if path is None:
            return cls("default", read_domains(DEFAULT_FOLDER))
        return cls(path.name, {path.stem: read_documents(path)})


class Passage(NamedTuple):
    """One sequence, read from a fresh state. Each input is followed by its target."""

    domain: str
    tokens: list[int]

    @property
    def inputs(self) -> list[int]:
        return self.tokens[:-1]

    @property
    def targets(self) -> list[int]:
        return self.tokens[1:]


def cut_passages(text: Text, files: ChatFiles, context: int, max_tokens: int | None = None) -> list[Passage]:
    """`max_tokens` is shared evenly among the domains, and what a short one cannot use goes to the others."""
    names = list(text.domains)[: None if max_tokens is None else max_tokens // 2]  # a prediction takes two tokens
    encoded = {name: encode_documents(text.domains[name], files, max_tokens) for name in names}
    shares = {name: sum(map(len, documents)) for name, documents in encoded.items()}
    if max_tokens is not None:
        for place, name in enumerate(sorted(names, key=shares.__getitem__)):
            shares[name] = min(shares[name], max_tokens // (len(names) - place))
            max_tokens -= shares[name]
    length = min(SEQUENCE_TOKENS, context)
    passages = []
    for name, left in shares.items():
        for document in encoded[name]:
            kept = document[:left]
            passages += [Passage(name, kept[start : start + length + 1]) for start in range(0, len(kept) - 1, length)]
            left -= len(kept)
    if not passages:
        raise LingEdgeError("The text has fewer than two tokens, so there is nothing to predict. Give a longer one.")
    return passages
