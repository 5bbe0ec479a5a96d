"""The target for what a model's files say about embedding and reranking."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

from mutations import damage_bytes, damage_gguf, damage_json
from run import Case

from jaxinfer import JaxinferError, Tokenizer
from jaxinfer.engine.reading.labels import Classifier
from jaxinfer.engine.reading.vectors import Embedder, Reranker
from jaxinfer.engine.requests import Prompts
from jaxinfer.loaders.open import describe
from jaxinfer.loaders.retrieval import read_retrieval
from jaxinfer.sources.gguf_header import read_header
from jaxinfer.text.chat.template import ChatTemplate
from tests.retrieval_models import DATA, write_embedder, write_reranker


def make_tasks(model: Path) -> None:
    found, tokenizer = describe(model), Tokenizer.load(model)
    retrieval = read_retrieval(found.source, found.config, tokenizer)
    prompts = Prompts(ChatTemplate(tokenizer), found.config.vocab_size, found.config.context, {}, retrieval)
    with suppress(JaxinferError):
        Classifier(prompts, ["yes", "no"]).task([{"role": "user", "content": "a"}])
    try:
        Embedder(prompts, instruction="Find").task("a")
    except JaxinferError:
        Reranker(prompts, instruction="Find").task("a", "b")


@contextmanager
def pooling(folder: Path) -> Iterator[Case]:
    models = write_embedder(folder / "e"), write_reranker(folder / "r")

    def case(draw: Random) -> None:
        if draw.random() < 0.4:
            source = draw.choice(sorted(DATA.glob("*.gguf")))
            (folder / "m.gguf").write_bytes(damage_gguf(read_header(source), source.read_bytes(), draw))
            return make_tasks(folder / "m.gguf")
        model = draw.choice(models)
        path = draw.choice([model / "modules.json", *model.glob("*/config.json"), model / "tokenizer.json"])
        sound = path.read_bytes()
        path.write_bytes(damage_json(sound, draw) if draw.random() < 0.8 else damage_bytes(sound, draw))
        try:
            make_tasks(model)
        finally:
            path.write_bytes(sound)

    yield case
