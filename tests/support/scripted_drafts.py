from ling_edge.engine.speculation import Draft, Drafter


class Scripted(Drafter):
    """Drafts of every size from a known reply, with a wrong token at every place in turn. Some are left to MTP."""

    def __init__(self, text):
        super().__init__(mtp=True)
        self._text = text
        self._turn = 0

    def start(self, tokens):
        self._length = len(tokens)

    def propose(self, most):
        self._turn += 1
        size = min((3, 1, 7, 0, 2)[self._turn % 5], most)
        wrong = self._turn % 7
        tokens = (token + (place == wrong) for place, token in enumerate(self._text[self._length :][:size]))
        return Draft(size, () if self._turn % 4 == 3 else tuple(tokens))

    def time(self, draft, seconds):
        pass
