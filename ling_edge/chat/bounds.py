"""The stated limits on the size of a message, a list of tools and a schema."""

from collections.abc import Mapping
from typing import Any

from ling_edge.errors import LingEdgeError

MOST_DEPTH = 100
MOST_VALUES = 200_000
MOST_REFERENCES = 2_000
MOST_PATTERN_CHARACTERS = 10_000


def require_bounded(value: Any, subject: str) -> None:
    """Refuses a JSON value that recursive code could not walk quickly and safely.

    A part counts each time it is reached, as JSON would write it, so a value that contains itself is refused too.
    """
    level = [value]
    count = 1
    for _ in range(MOST_DEPTH):
        inner: list[Any] = []
        for each in level:
            if isinstance(each, str | int):  # most values are, and this test is far quicker than the next
                continue
            if isinstance(each, Mapping):
                inner += each.values()
            elif isinstance(each, list | tuple):
                inner += each
            if count + len(inner) > MOST_VALUES:
                raise LingEdgeError(f"{subject} has more than {MOST_VALUES:,} JSON values. Make it smaller.")
        if not inner:
            return
        count += len(inner)
        level = inner
    raise LingEdgeError(f"{subject} is nested more than {MOST_DEPTH} levels deep. Flatten it.")


def require_enforceable(schemas: list[Any]) -> None:
    """Refuses bounded schemas that have too many references or too much in regular expressions.

    llguidance recurses along references. A mask can take it time and memory that are quadratic in a pattern's length,
    which compiling the pattern does not show.
    """
    references = set[str]()
    patterns = set[str]()
    pending = list(schemas)
    while pending:
        part = pending.pop()
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, Mapping):
            pending += part.values()
            if isinstance(part.get("$ref"), str):
                references.add(part["$ref"])
            if isinstance(part.get("pattern"), str):
                patterns.add(part["pattern"])
            if isinstance(part.get("patternProperties"), Mapping):
                patterns.update(map(str, part["patternProperties"]))
    if len(references) > MOST_REFERENCES:
        raise LingEdgeError(f"The schemas have more than {MOST_REFERENCES:,} different $refs. Simplify them.")
    if sum(map(len, patterns)) > MOST_PATTERN_CHARACTERS:
        raise LingEdgeError(f"The schemas' patterns have over {MOST_PATTERN_CHARACTERS:,} characters. Shorten them.")
