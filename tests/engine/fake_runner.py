"""A runner without tensors. Its cache holds, for each position, a hash of the tokens up to it, in the places where a
real pool keeps keys and values, and every read is checked against the sequence's own tokens."""

import numpy as np

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.scheduling.sequences import DrawnToken

VOCABULARY, END = 50, 49


def chain(tokens):
    states, state = [], 0
    for token in tokens:
        states.append(state := hash((state, token)))
    return states


def next_token(state, last, key):
    """Mostly counts in a circle, so that lookup's guesses are often right and sometimes wrong."""
    draw = hash((state, key)) % 400
    return END if draw == 0 else draw % END if draw < 40 else (last + 1) % 11


def logprob(state, token):
    return -(hash((state, token)) % 1000) / 128


def expected_tokens(request, choice):
    tokens, key = list(request.prompt), int(choice.sampler.key[0])
    state = chain(tokens)[-1]
    while len(tokens) < choice.sequence.limit:
        tokens.append(next_token(state, tokens[-1], key))
        state = hash((state, tokens[-1]))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


class FakeRunner:
    def __init__(self, sizes):
        self.sizes, self.max_steps = sizes, 16
        self.pages, self.tails, self.window_pages, self.rows = {}, {}, {}, {}
        self.computed_tokens, self.steps = 0, []
        self.interrupt = None  # "keeps" or "loses" the pool, in the next step
        self._lost = False

    def forward(self, spans):
        assert 0 < sum(len(span.tokens) for span in spans) <= self.sizes.chunk
        assert len({span.sequence.tail for span in spans}) == len(spans) <= self.sizes.rows
        self.steps.append([len(span.tokens) for span in spans])
        hidden = [row for span in spans for row in self._run(span.sequence, span.past, span.tokens)]
        self._maybe_interrupt()
        return hidden

    def can_decode(self, spans, steps):
        return True

    def decode(self, spans, samplers, end_tokens, steps):
        self.steps.append([1] * len(spans))
        fed = [list(span.tokens) for span in spans]
        for _ in range(steps):
            for span, tokens, sampler in zip(spans, fed, samplers, strict=True):
                (row,) = self._run(span.sequence, span.past + len(tokens) - 1, tokens[-1:], tokens[1:-1])
                tokens.append(next_token(*row, int(sampler.key[0])))
            if any(tokens[-1] in ends for tokens, ends in zip(fed, end_tokens, strict=True)):
                break
        self._maybe_interrupt()
        return [_draws(tokens[1:]) for tokens in fed]

    def sample(self, hidden, rows, samplers, drafts):
        assert len(rows) <= self.sizes.logit_rows
        tokens = [next_token(*hidden[row], int(sampler.key[0])) for row, sampler in zip(rows, samplers, strict=False)]
        return _draws(tokens), np.ones(len(rows), bool)

    def score(self, hidden, rows, targets):
        return [(logprob(hidden[row][0], target), [], []) for row, target in zip(rows, targets, strict=True)]

    def copy_row(self, source, target):
        self.rows[target] = self.rows[source]

    def recover(self):
        lost, self._lost = self._lost, False
        return not lost

    def _maybe_interrupt(self):
        kind, self.interrupt = self.interrupt, None
        if kind == "loses":
            self.pages, self.tails, self.window_pages, self.rows, self._lost = {}, {}, {}, {}, True
        if kind:
            raise KeyboardInterrupt

    def _run(self, sequence, past, tokens, unrecorded=()):
        quantized = self.sizes.format.quantized
        table = sequence.pages[self.sizes.format.sink_pages :]
        states = chain([*sequence.tokens[:past], *unrecorded, *tokens])
        whole = past // PAGE_TOKENS

        def own(page):
            store, place = (self.tails, sequence.tail) if quantized else (self.pages, table[page])
            return store.setdefault(place, [None] * PAGE_TOKENS)

        held = [state for page in table[:whole] for state in self.pages[page]] + own(whole)[: past % PAGE_TOKENS]
        assert held == states[:past]
        assert not (quantized and whole) or self.pages[sequence.pages[0]] == states[:4]
        for position in range(past, past + len(tokens)):
            page, offset = divmod(position, PAGE_TOKENS)
            assert page >= len(sequence.shared), "a shared page is being written"
            own(page)[offset] = states[position]
            if quantized and offset == PAGE_TOKENS - 1:
                self.pages[table[page]] = list(own(page))
                if page == 0:
                    self.pages[sequence.pages[0]] = own(page)[:4]
        if self.sizes.window:
            self._run_window(sequence.window, past, states)
        if self.sizes.recurrent:
            assert sequence.tail < self.sizes.tails and (not past or self.rows[sequence.tail] == states[past - 1])
            self.rows[sequence.tail] = states[-1]
        self.computed_tokens += len(tokens)
        return list(zip(states[past:], tokens, strict=True))

    def _run_window(self, window, past, states):
        """Every id of a page holds the same here, so a sink page is checked too."""
        first = max(0, past // PAGE_TOKENS - self.sizes.window_reach)
        for index in range(first, -(-len(states) // PAGE_TOKENS)):
            start = index * PAGE_TOKENS
            known, whole = max(0, past - start), states[start : start + PAGE_TOKENS]
            assert known >= PAGE_TOKENS or not window[index].entry, "a shared window page is being written"
            assert len(window[index].pages) == 1 + self.sizes.format.sink_pages * (index == 0)
            for place in window[index].pages:
                assert self.window_pages.get(place, [])[:known] == whole[:known]
                self.window_pages[place] = whole


def _draws(tokens):
    return [DrawnToken(token, False, 0.0, None, None, 0.0) for token in tokens]
