"""How a model wants the texts that it embeds or reranks."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxinfer.config import ModelConfig
from jaxinfer.errors import InputError, ModelError, UnsupportedError, warn_once
from jaxinfer.sources.pooling import Pooling
from jaxinfer.text.tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on, as its model card gives it.
QWEN3_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_END_OF_TEXT = "<|endoftext|>"
_INSTRUCTION = re.compile(r"(?<=<Instruct>: )[^\n]*")
_PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")


@dataclass
class Retrieval:
    tokenizer: Tokenizer
    config: ModelConfig
    pooling: Pooling
    head: np.ndarray | None = None  # float32 [2, width], for "yes" and "no"; None unless the model can rerank

    @cached_property
    def end_id(self) -> int | None:
        """The token that follows every text to embed. Qwen3-Embedding pools it, whatever a file asks for."""
        asked, pooling = self.tokenizer.vocabulary.appended_id, self.pooling
        pools_like_qwen3 = self.config.architecture == "qwen3" and pooling.mode == "last"
        if pools_like_qwen3 and (pooling.is_qwen3_embedding or asked is None):
            return self.tokenizer.controls.ids.get(_END_OF_TEXT, asked)
        return asked

    @cached_property
    def answer_ids(self) -> tuple[int, int] | None:
        """The tokens "yes" and "no", if the model may be a Qwen3-Reranker."""
        if self.config.architecture != "qwen3" or self.pooling.mode in ("mean", "last"):
            return None
        tokens = self.tokenizer.vocabulary.tokens[: self.config.vocab_size]
        if "yes" not in tokens or "no" not in tokens:
            return None
        ids = tokens.index("yes"), tokens.index("no")
        return ids if self.pooling.answer_ids in (None, ids) else None

    def embedding_ids(self, text: str | list[int], instruction: str | None) -> list[int]:
        """The text stays text, but for an end token that its author has added already."""
        end = self.end_id
        if isinstance(text, str):
            text = text if end is None else text.removesuffix(self.tokenizer.vocabulary.tokens[end])
            ids = self.tokenizer.encode(text if instruction is None else f"Instruct: {instruction}\nQuery:{text}")
        elif instruction is None:
            ids = text
        else:
            raise InputError("an instruction goes before text, and this is token ids")
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def rerank_template(self, with_instruction: bool) -> list[str | int]:
        """Control tokens, and the texts between them with their placeholders. Raises unless the model can rerank."""
        name = self.pooling.name
        if self.pooling.problem:
            raise UnsupportedError(self.pooling.problem)
        has_prompt = self.pooling.rerank_template or self.config.architecture == "qwen3"
        if not has_prompt or (self.head is None and self.answer_ids is None):
            raise UnsupportedError(
                f"{name} is not a reranker of Qwen3-Reranker's kind; load one, or ask this model about each document "
                "with classify and the labels 'yes' and 'no'"
            )
        if self.pooling.mode != "rank":
            warn_once(f"nothing in {name} says that it is a reranker; rerank asks it Qwen3-Reranker's question anyway")
        template = self.pooling.rerank_template or QWEN3_RERANK_TEMPLATE
        if "{query}" not in template or "{document}" not in template:
            raise ModelError(f"the rerank template of {name} lacks {{query}} or {{document}}; convert the model again")
        if with_instruction:
            template, found = _INSTRUCTION.subn("{instruction}", template, count=1)
            if not found:
                raise InputError(f"the rerank template of {name} has no place for an instruction; leave it out")
        return self.tokenizer.controls.split(template)

    def rerank_ids(self, template: list[str | int], query: str, document: str, instruction: str | None) -> list[int]:
        """The texts go in after the control tokens are cut out, and all at once, so they stay text."""
        texts = {"query": query, "document": document, "instruction": instruction or ""}
        parts = [p if isinstance(p, int) else _PLACEHOLDER.sub(lambda match: texts[match[1]], p) for p in template]
        return self.tokenizer.encode_parts(parts, add_bos=None)
