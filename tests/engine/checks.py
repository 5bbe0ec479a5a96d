from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

from jaxinfer.scheduling.scheduler import Scheduler
from jaxinfer.scheduling.snapshots import SnapshotStore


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
        assert isinstance(parent, int) or store.entries[parent.key] is parent
    assert store.idle_pages == sum(len(entry.pages) for entry in store.idle) <= store.idle_limit
    assert store.held <= store.preferred or len(running) == 1
    assert not any(sequence.pages or sequence.window for sequence in (*scheduler.waiting, *scheduler.arrived))
    tails = [sequence.tail for sequence in running]
    if isinstance(store, SnapshotStore):
        check_snapshots(store, running)
    if getattr(store, "recurrent", False):
        held = tails + [sequence.fork.row for sequence in running if sequence.fork and sequence.fork.row >= 0]
        rows = held + [snapshot.row for snapshot in store.snapshots.values()]
        assert sorted(store.rows.free + rows) == list(range(store.rows.total)) and store.rows.held == len(held)
    else:
        assert sorted(store.free_tails + tails) == list(range(store.tails))


def check_snapshots(store, running):
    assert all(store.entries[entry.key] is entry for entry in store.snapshots)
    users = Counter(page for sequence in running for page in sequence.window.values())
    holds = Counter(page for snapshot in store.snapshots.values() for page in snapshot.window)
    cached = {entry.window for entry in store.entries.values()} - {None}
    pages = {*users, *holds, *cached}
    assert all((page.users, page.holds) == (users[page], holds[page]) for page in pages)
    assert store.loose.keys() == cached - users.keys() - holds.keys() and cached >= holds.keys()
    ids = [place for page in pages for place in page.pages]
    assert sorted(store.window_ids.free + ids) == list(range(store.window_ids.total))
    assert store.window_ids.held == sum(len(page.pages) for page in users)


def check_idle(engine):
    check_pages(engine.scheduler)
    assert not engine.busy and not len(engine.scheduler) and engine.scheduler.store.held == 0
    assert not engine.scheduler.leaders


@contextmanager
def scheduling(llm, *, pages=None, rows=None, chunk=None, sharing=True, speculator=None):
    """The same compiled programs under an empty cache and other limits."""
    engine, sizes = llm.engine, llm.engine.runner.sizes
    pages, before = pages or sizes.pages, engine.speculator
    store = replace(sizes, device_pages=pages, host_pages=0, idle_pages=pages).new_store(sharing)
    engine.scheduler = Scheduler(store, rows or sizes.rows, chunk or sizes.chunk)
    engine.speculator = speculator
    try:
        yield engine.scheduler
        check_idle(engine)
    finally:
        engine.scheduler, engine.speculator = engine.new_scheduler(), before
