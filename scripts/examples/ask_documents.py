"""Answers questions from a folder of .txt and .md files: finds the nearest passages, reranks them, and asks a model."""

import argparse
import json
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxinfer import LLM, InputError, JaxinferError, SamplingParams

PASSAGE_CHARACTERS, CANDIDATES, SOURCES = 1000, 20, 3
TASK = "Given a question, retrieve passages that answer it"


class Passage(NamedTuple):
    file: str
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """Each paragraph is a passage, or several if it is long."""
    passages = []
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".txt", ".md") and path.is_file()):
        data = path.read_bytes()
        try:
            text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text") from None
        pieces = (piece for paragraph in text.split("\n\n") for piece in textwrap.wrap(paragraph, PASSAGE_CHARACTERS))
        passages += [Passage(path.relative_to(folder).as_posix(), piece) for piece in pieces]
    if not passages:
        raise InputError(f"{folder} has no .txt or .md file with text")
    return passages


def nearest(embedder: LLM, questions: list[str], passages: list[Passage], pooling: str | None) -> list[list[Passage]]:
    """Vectors have unit length, so their products are cosines. Only an embedding model knows instructions."""
    vectors = embedder.embed([passage.text for passage in passages], pooling=pooling)
    queries = embedder.embed(questions, pooling=pooling, instruction=None if pooling else TASK)
    return [[passages[at] for at in np.argsort(-cosines)[:CANDIDATES]] for cosines in queries @ vectors.T]


def reranked(reranker: LLM, question: str, passages: list[Passage]) -> list[Passage]:
    scores = reranker.rerank(question, [passage.text for passage in passages], instruction=TASK)
    return [passages[at] for at in np.argsort(-scores)]


def conversation(question: str, sources: list[Passage]) -> list[dict[str, str]]:
    passages = "\n\n".join(source.text for source in sources)
    return [{"role": "user", "content": f"{passages}\n\nAnswer from the passages above. {question}"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the chat model that answers")
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--embedder", default="Qwen/Qwen3-Embedding-0.6B", help="default: %(default)s")
    parser.add_argument("--pooling", choices=["mean", "last"], help="for an embedder that states none")
    parser.add_argument("--reranker", help="such as Qwen/Qwen3-Reranker-0.6B; default: none")
    parser.add_argument("--max-tokens", type=int, default=512, help="of an answer; default: %(default)s")
    args = parser.parse_args()
    passages, params = read_passages(args.folder), SamplingParams(temperature=0, max_tokens=args.max_tokens)
    # One model at a time, so that each may use all the memory.
    with LLM(args.embedder) as embedder:
        found = nearest(embedder, args.questions, passages, args.pooling)
    if args.reranker:
        with LLM(args.reranker) as reranker:
            found = [reranked(reranker, *pair) for pair in zip(args.questions, found, strict=True)]
    sources = [best[:SOURCES] for best in found]
    with LLM(args.model) as llm:
        answers = llm.chat(list(map(conversation, args.questions, sources)), params)
    for question, answer, used in zip(args.questions, answers, sources, strict=True):
        files = ", ".join(dict.fromkeys(source.file for source in used))
        print(f"{question}\n{answer.error or answer.text.strip()}\nSources: {files}\n")


if __name__ == "__main__":
    try:
        main()
    except (JaxinferError, OSError) as error:
        sys.exit(f"error: {error}")
