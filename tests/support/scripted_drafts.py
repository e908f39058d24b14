"""A drafter that follows a script instead of the clock."""

from ling_edge.engine.speculation import Draft, Drafter, Match


class Scripted(Drafter):
    """It drafts every size from a known reply, with a wrong token at every place in turn, and leaves some to MTP."""

    def __init__(self, text):
        super().__init__(mtp=True)
        self._text = text
        self._turn = 0

    def observe(self, match, tokens):
        is_known = tokens.tolist() == self._text[: len(tokens)]
        return Match(is_known, self._text[len(tokens) :])

    def propose(self, match, most, sequences):
        if not match.length:
            return Draft()
        self._turn += 1
        size = min((3, 1, 7, 0, 2)[self._turn % 5], most)
        if self._turn % 4 == 3:
            return Draft(size)
        tokens = match.following[:size]
        wrong = self._turn % 7
        if wrong < len(tokens):
            tokens[wrong] += 1
        return Draft(size, tuple(tokens))

    def time(self, draft, sequences, seconds):
        pass
