import random
from types import SimpleNamespace

from jaxinfer.config import CACHE_FORMATS
from jaxinfer.engine.drafts.small_model import DraftModel
from jaxinfer.planner.memory_plan import Sizes
from jaxinfer.scheduling.sequences import Sequence
from jaxinfer.scheduling.speculation import PromptLookup

FREE = SimpleNamespace(can_speculate=True)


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
