"""Chooses the marks of a prompt, which are the lengths at which its state is worth a snapshot."""

from collections import Counter

import numpy as np

from ling_edge.engine.cache import disk
from ling_edge.engine.cache.prefix_cache import Spacing
from ling_edge.engine.sequence import Sequence

_KDA_CHUNK = 16  # tokens; a GPU's prefill keeps its bits if it is cut only after whole ones
_MOST_BRANCHES = 3  # that get a snapshot in one chunk, since their states are outside any budget until it ends


def place_marks(sequence: Sequence, end: int, waiting: list[Sequence], spacing: Spacing) -> list[int]:
    """Returns the marks of the chunk from the sequence's present length up to `end`, rising.

    They go after the first message, which other conversations share, before the last two, where waiting prompts
    branch off, now and then in a long prompt, and at its end, since the next turn may render the reply differently.
    """
    start = sequence.length
    if sequence.generated or start == end:
        return []
    prompt_length = len(sequence.prompt)
    marks = []
    previous = sequence.saved_length
    boundaries = _boundaries(sequence)
    for place in boundaries[:1] + boundaries[1:][-2:]:
        if max(start + 1, previous + spacing.least_gap) <= place <= end:
            marks.append(place)
            previous = place
    due = previous + max(spacing.interval, end // 8)
    if end == prompt_length or due <= end < prompt_length - spacing.interval // 2:
        marks.append(end)
    for shared in _branches(sequence, waiting, range(max(start + 1, spacing.least_shared), end + _KDA_CHUNK)):
        cut = max(mark for mark in (start, *marks) if mark <= shared)
        marks.append(end if shared >= end else shared - (shared - cut) % _KDA_CHUNK)
    return sorted(set(marks) - {start})


def is_landmark(sequence: Sequence, mark: int) -> bool:
    """Says whether a mark ends the first message or a prompt that took long, which another day is likely to reuse."""
    was_long = mark - (sequence.cached_length or 0) >= disk.GAP
    return (mark == len(sequence.prompt) and was_long) or [mark] == _boundaries(sequence)[:1]


def shared_ahead(leader: Sequence, follower: Sequence) -> int:
    """Returns the length of a common prefix that the follower could start from, if the leader has yet to end it."""
    if leader.generated or follower.generated or follower.extras.prompt_logits:
        return 0
    if leader.extras.cache_salt != follower.extras.cache_salt or (follower.exact and not leader.exact):
        return 0
    both = min(len(leader.prompt), len(follower.prompt))
    differences = np.flatnonzero(leader.prompt[:both] != follower.prompt[:both])
    shared = int(differences[0]) if len(differences) else both
    if not follower.can_resume(shared, has_hidden_states=shared == len(leader.prompt)):
        shared -= 1
    return shared if shared > leader.length else 0


def _branches(leader: Sequence, waiting: list[Sequence], within: range) -> list[int]:
    """Returns the lengths in that range at which the most waiting prompts part from the leader's, rising."""
    lengths = (shared_ahead(leader, each) for each in waiting)
    followers = Counter(length for length in lengths if length in within)
    return sorted(length for length, _ in followers.most_common(_MOST_BRANCHES))


def _boundaries(sequence: Sequence) -> list[int]:
    return sorted(place for place in sequence.extras.boundaries if 0 < place < len(sequence.prompt))
