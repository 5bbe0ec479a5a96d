"""From a row to the engine's task, and from its result to the row's line of output: a class for each kind of job."""

from jaxinfer.batch.answers.base import Answers
from jaxinfer.batch.answers.generating import Generating
from jaxinfer.batch.answers.reading import Embedding, Labelling, Reranking

KINDS: dict[str, type[Answers]] = {"generate": Generating, "labels": Labelling, "embed": Embedding, "rerank": Reranking}
