import random
from types import SimpleNamespace

import pytest

from jaxinfer.config import CACHE_FORMATS
from jaxinfer.engine.drafts import trained
from jaxinfer.engine.drafts.small_model import DraftModel
from jaxinfer.engine.drafts.trained import TrainedDraft
from jaxinfer.models.drafts.dflash import DFlash
from jaxinfer.models.drafts.head import Head
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.scheduling.sequences import Sequence
from jaxinfer.scheduling.speculation import PromptLookup

FREE = SimpleNamespace(can_speculate=True)
BLOCK = DFlash((), width=7, mask_token=0, causal=False, markov_rank=1, from_anchor=True, has_confidence=True)


def follow(lookup, prompt, continuation):
    """Steps and verified guesses that it takes to write `continuation`."""
    sequence, whole = Sequence(list(prompt)), prompt + continuation
    steps = guesses = 0
    while len(sequence.tokens) < len(whole):
        (draft,) = lookup.propose([(sequence, FREE)], 31)
        truth = whole[len(sequence.tokens) :]
        right = next((i for i, (a, b) in enumerate(zip(draft, truth, strict=False)) if a != b), len(draft))
        sequence.tokens += truth[: right + 1]
        steps, guesses = steps + 1, guesses + len(draft)
    return steps, guesses


def test_a_copy_takes_few_steps():
    text = random.Random(0).choices(range(50_000, 60_000), k=300)  # these ids are surrogates as characters
    assert follow(PromptLookup(0.1), text, text)[0] < 45


def test_it_backs_off_when_matches_lead_nowhere_and_returns_when_they_do():
    noise = random.Random(0).choices(range(12), k=1500)
    steps, guesses = follow(PromptLookup(0.25), noise[:500], noise[500:])
    assert guesses < 0.1 * steps
    assert follow(PromptLookup(0.25), noise[:500], noise[500:] + noise[:400])[0] < steps + 100


def test_the_longest_match_wins_over_the_latest():
    tokens = [1, 2, 3, 4, 5, 6, 70, 9, 5, 6, 80, 1, 2, 3, 4, 5, 6]
    assert PromptLookup(0.02).propose([(Sequence(tokens), FREE)], 2) == [[70, 9]]


def test_rows_that_cannot_speculate_get_no_draft():
    rows = [(Sequence([1, 2, 3] * 20), sampler) for sampler in (SimpleNamespace(can_speculate=False), FREE)]
    assert PromptLookup(0.02).propose(rows, 4) == [[], [1, 2, 3, 1]]


def test_drafts_shorten_when_verifying_is_measured_to_be_dear():
    lookup = PromptLookup(0.05)
    (cheap,) = lookup.worthwhile([[0.8] * 15], 31)
    lookup.timed(1, 0, 1.0)
    for _ in range(30):
        lookup.timed(1, 4, 3.0)
    assert abs(lookup.token_cost - 0.5) < 0.01
    assert lookup.worthwhile([[0.8] * 15], 31)[0] <= 2 < 6 <= cheap


def test_a_draft_model_that_is_measured_to_be_slow_stops_drafting():
    sizes = Sizes(CACHE_FORMATS["f16"], 1, 8, 8, table_pages=4, device_pages=4)
    draft = DraftModel(SimpleNamespace(sizes=sizes), token_cost=0.2, draft_cost=0.25)
    assert draft.worthwhile([[0.8] * 4], 31, draft.draft_cost) != [0]
    draft.timed(1, 0, 1.0)
    for _ in range(10):
        draft.draft_timed(1, 0.9)
    assert draft.worthwhile([[0.8] * 4], 31, draft.draft_cost) == [0]


class Simulation:
    """A `TrainedDraft` for a block of 7 on a clock of its own, on which a plain step of one row takes 1.

    The draft's confidence is always 0.8, whatever share of its guesses is right.
    """

    sizes = Sizes(CACHE_FORMATS["f16"], 32, 512, 32, table_pages=4, device_pages=4)

    def __init__(self, monkeypatch, drafter=BLOCK):
        monkeypatch.setattr(trained, "time", SimpleNamespace(perf_counter=lambda: self.now))
        self.speculator, self.now, self.draw = TrainedDraft(self, drafter, 0.2, 0.15), 0.0, random.Random(0)
        self.text = random.Random(1).sample(range(1, 10**6), 20_000)  # nothing repeats, so lookup finds nothing

    def guess(self, spans, steps):
        self.now += 0.25 * (steps if self.speculator.drafter.is_stepwise else 1)
        truths = [self.text[span.end :][:steps] for span in spans]
        return [([token * (self.draw.random() < self.right) for token in each], [0.8] * steps) for each in truths]

    def speed_up(self, right, token_cost=0.07, rows=1, tokens=400, depth=10):
        self.right, began, plain, written = right, self.now, 1 + token_cost * (rows - 1), 0
        sequences = [Sequence(self.text[:depth], limit=len(self.text), computed=depth - 1) for _ in range(rows)]
        while written < tokens * rows:
            drafts = self.speculator.propose([(sequence, FREE) for sequence in sequences], 32 - rows)
            drafted = sum(map(len, drafts))
            self.speculator.timed(rows, drafted, plain + token_cost * drafted)
            self.now += plain + token_cost * drafted
            for sequence, draft in zip(sequences, drafts, strict=True):
                truth = self.text[len(sequence.tokens) :][: len(draft) + 1]
                kept = 1 + next((i for i, (a, b) in enumerate(zip(draft, truth, strict=False)) if a != b), len(draft))
                sequence.tokens += truth[:kept]
                sequence.computed, written = sequence.computed + kept, written + kept
        return written / rows * plain / (self.now - began)


def best_speed_up(right, token_cost, step_cost=0.0, run_cost=0.25):
    """With the one best length, known in advance."""
    return max(sum(right**i for i in range(n + 1)) / (1 + run_cost + n * (token_cost + step_cost)) for n in range(8))


@pytest.mark.parametrize(("right", "token_cost"), [(0.8, 0.07), (0.95, 0.03), (0.7, 0.2)])
def test_a_trained_draft_gets_close_to_the_best_length(monkeypatch, right, token_cost):
    assert Simulation(monkeypatch).speed_up(right, token_cost, tokens=4000) > 0.9 * best_speed_up(right, token_cost)
    stepwise = Simulation(monkeypatch, Head()).speed_up(right, token_cost, tokens=4000)
    assert stepwise > 0.9 * best_speed_up(right, token_cost, step_cost=0.25, run_cost=0)


def test_a_trained_draft_that_is_never_right_costs_little_and_returns_when_it_is(monkeypatch):
    simulation = Simulation(monkeypatch)
    assert simulation.speed_up(0.0, tokens=256) > 0.97
    simulation.guess = lambda spans, steps: (
        setattr(simulation, "right", 0.9 * (spans[0].end > 300)) or Simulation.guess(simulation, spans, steps)
    )
    assert simulation.speed_up(0.0, tokens=1500) > 1.5


def test_a_trained_draft_backs_off_at_depth_and_in_a_wide_batch_and_comes_back(monkeypatch):
    simulation = Simulation(monkeypatch)
    assert simulation.speed_up(0.7) > 1.5
    assert simulation.speed_up(0.7, token_cost=0.8, depth=10_000) > 0.9
    assert simulation.speed_up(0.7) > 1.4
    assert simulation.speed_up(0.7, rows=5) == pytest.approx(1)


def test_lookup_takes_over_from_a_trained_draft_in_a_long_copy(monkeypatch):
    simulation = Simulation(monkeypatch)
    simulation.text = simulation.text[:500] * 3
    assert simulation.speed_up(0.5, depth=500) > 2 * best_speed_up(0.5, 0.07)
