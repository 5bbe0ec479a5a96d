"""A prefix's pages on disk.

Version 1, in the frame of `sources.saving`: the pages in table order, each as its part of every plane of the pool.
"""

from pathlib import Path
from typing import IO

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.core import Engine
from jaxinfer.engine.requests import Task
from jaxinfer.errors import InputError, warn_once
from jaxinfer.scheduling.sequences import PageStore, Sequence
from jaxinfer.sources.saving import FileFormat, FrameReader

FORMAT = FileFormat(
    name="a saved prefix",
    magic=b"jaxinfer prefix\n",
    version=1,
    max_header_bytes=64 << 20,
    writer="save_prefix",
    remedy="save the prefix again",
    version_remedy="save it again",
)
_MUST_MATCH = {"model": "another model", "kv_cache": "another cache type"}


class _Saving(Task):
    def __init__(self, engine: Engine, tokens: list[int], identity: dict[str, str], file: IO[bytes]) -> None:
        super().__init__(tokens, [Sequence(list(tokens))])
        self.runner, self.identity, self.file = engine.runner, identity, file
        self.failure: OSError | None = None

    def computed(self, sequence: Sequence) -> None:
        try:
            self.write(sequence.pages)
        except OSError as error:  # it must not end the step, which may be another thread's
            self.failure = error
        except ValueError:
            if not self.file.closed:  # as it is once Ctrl-C has ended the call
                raise
        self.done = True

    def write(self, pages: list[int]) -> None:
        planes = (plane.tobytes() for page in pages for plane in self.runner.read_page(page))
        FORMAT.write(self.file, {**self.identity, "tokens": self.prompt}, planes)


def save_prefix(engine: Engine, tokens: list[int], identity: dict[str, str], path: Path) -> int:
    """Computes and writes the whole pages of `tokens`. The file appears complete or not at all."""
    tokens = tokens[: len(tokens) // PAGE_TOKENS * PAGE_TOKENS]
    if not tokens:
        warn_once(f"a prefix is kept in pages of {PAGE_TOKENS} tokens, so a shorter one saves no work")
    with FORMAT.create(path) as file:
        task = _Saving(engine, tokens, identity, file)
        if tokens:
            list(engine.run([task]))
        else:
            task.write([])
        if task.failure:
            raise task.failure
        if task.error:
            raise InputError(f"cannot save {path}: {task.error}")
    return len(tokens)


def load_prefix(engine: Engine, identity: dict[str, str], path: Path) -> int:
    """Puts a file's pages into the prefix cache, once all of them have passed the checksum."""

    def read(store: PageStore) -> int:
        with FORMAT.open(path) as file:
            return _read_pages(engine, store, _checked_tokens(file, identity), file)

    return engine.with_pages(read)


def _read_pages(engine: Engine, store: PageStore, tokens: list[int], file: FrameReader) -> int:
    engine.prompts.check_length(len(tokens))
    if not all(0 <= token < engine.runner.config.vocab_size for token in tokens):
        raise file.damaged("it has tokens that the model lacks")
    shapes = engine.runner.programs.page_shapes()
    pages = store.format.pages_for(len(tokens)) if tokens else 0
    file.expect(pages * store.format.page_bytes(engine.runner.config))
    sequence = Sequence(tokens)
    try:
        store.attach(sequence, store.match(sequence, len(tokens)))
        known = len(sequence.pages)
        store.grow(sequence, len(tokens), store.total)
        for index, page in enumerate(sequence.pages[:pages]):
            contents = [file.read_array(like.shape, like.dtype) for like in shapes]
            if index >= known:
                engine.runner.write_page(page, contents)
        file.check_sum()
        sequence.computed = len(tokens)
        store.publish(sequence)
        store.idle_limit = max(store.idle_limit, store.idle_pages + pages)  # the user asked for these
    finally:
        store.release(sequence)
    return len(tokens)


def _checked_tokens(file: FrameReader, identity: dict[str, str]) -> list[int]:
    tokens, *values = file.fields(["tokens", *identity])
    saved, path = dict(zip(identity, values, strict=True)), file.path
    if not isinstance(tokens, list) or len(tokens) % PAGE_TOKENS or any(type(token) is not int for token in tokens):
        raise file.damaged("its tokens are not whole pages of ids")
    for name, difference in _MUST_MATCH.items():
        if saved[name] != identity[name]:
            raise InputError(
                f"{path} was saved with {difference} ({name} {saved[name]!r:.60}, not {identity[name]!r}); "
                "load the model as it was then, or save the prefix again"
            )
    if saved["backend"] != identity["backend"]:
        warn_once(f"{path} was saved on the {saved['backend']!r:.20} back end, so results match only within rounding")
    return tokens
