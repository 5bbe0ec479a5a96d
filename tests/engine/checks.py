from collections import Counter
from contextlib import contextmanager

from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.sequences import PageStore


def check_pages(scheduler):
    """Every page and tail is in exactly one place, and every count is right."""
    store, running = scheduler.store, scheduler.running
    cached = [page for entry in store.entries.values() for page in entry.pages]
    own = []
    for sequence in running:
        shared = [page for entry in sequence.shared for page in entry.pages]
        assert sequence.pages[: len(shared)] == shared
        own += sequence.pages[len(shared) :]
    assert sorted(store.free + cached + own) == list(range(store.total))
    users = Counter(entry for sequence in running for entry in sequence.shared)
    for (parent, _), entry in store.entries.items():
        assert entry.users == users[entry] and (entry in store.idle) == (not entry.users)
        assert parent is None or store.entries[parent.key] is parent
    assert store.idle_pages == sum(len(entry.pages) for entry in store.idle) <= store.idle_limit
    assert store.held <= store.preferred or len(running) == 1
    tails = scheduler.free_tails + [sequence.tail for sequence in running]
    assert sorted(tails) == list(range(len(tails)))
    assert not any(sequence.pages for sequence in (*scheduler.waiting, *scheduler.arrived))


def check_idle(engine):
    check_pages(engine.scheduler)
    assert not engine.busy and not len(engine.scheduler) and engine.scheduler.store.held == 0
    assert not engine.scheduler.leaders


@contextmanager
def scheduling(llm, *, pages=None, rows=None, chunk=None, sharing=True, speculator=None):
    """The same compiled programs under an empty cache and other limits."""
    engine, sizes = llm.engine, llm.engine.runner.sizes
    pages, before = pages or sizes.pages, engine.speculator
    engine.scheduler = Scheduler(
        PageStore(sizes.format, pages, pages, pages, sharing), rows or sizes.rows, chunk or sizes.chunk
    )
    engine.speculator = speculator
    try:
        yield engine.scheduler
        check_idle(engine)
    finally:
        engine.scheduler, engine.speculator = engine.new_scheduler(), before
