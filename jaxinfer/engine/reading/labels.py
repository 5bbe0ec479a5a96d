"""Classifying: how likely each whole label is after a prompt, which is computed once."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import chain, islice, pairwise
from typing import Any

from jaxinfer.config import PAGE_TOKENS
from jaxinfer.engine.reading.scores import ONLY_FOR_MESSAGES, check_output_matrix, common_length
from jaxinfer.engine.requests import Prompts, Task, is_conversation, refuse_table
from jaxinfer.errors import InputError, warn_once
from jaxinfer.results import Classification, TokenLogprob
from jaxinfer.scheduling.sequences import Fork, Sequence
from jaxinfer.text.tokenizer import check_encodable

MAX_LABELS = 1024
# The plan has window pages for a branch that ends in the page after its stem's. A longer one is a sequence of its own.
LONGEST_BRANCH = PAGE_TOKENS


class Classifying(Task):
    """Scores each label's `endings` after the prompt. The last token of an ending is predicted, but never read."""

    def __init__(self, prompt: list[int], endings: dict[str, list[int]]) -> None:
        short = [label for label, tokens in endings.items() if len(tokens) <= LONGEST_BRANCH]
        groups = [short] * bool(short) + [[label] for label in endings if len(endings[label]) > LONGEST_BRANCH]
        self._targets: dict[Sequence, deque[tuple[str, int]]] = {}  # still to score, each with its label
        for group in groups:
            first, *others = (endings[label][:-1] for label in group)
            wanted = range(len(prompt) - 1, len(prompt) + len(first))
            fork = Fork(len(prompt), deque(others)) if others else None
            sequence = Sequence(prompt + first, wanted=wanted, fork=fork)
            self._targets[sequence] = deque((label, token) for label in group for token in endings[label])
        super().__init__(prompt, list(self._targets))
        self.limit = len(prompt) + max(map(len, endings.values())) - 1  # the longest that a sequence gets
        self._logprobs = dict.fromkeys(endings, 0.0)
        self._unfinished = len(groups)

    def targets(self, sequence: Sequence, positions: range) -> list[int]:
        return [token for _, token in islice(self._targets[sequence], len(positions))]

    def take(self, sequence: Sequence, read: list[TokenLogprob]) -> None:
        for score in read:
            self._logprobs[self._targets[sequence].popleft()[0]] += score.logprob

    def computed(self, sequence: Sequence) -> None:
        self._unfinished -= 1
        self.done |= not self._unfinished

    @property
    def result(self) -> Classification:
        if self.error:
            return Classification(None, {}, self.error)
        best = max(self._logprobs, key=self._logprobs.__getitem__)
        weights = {label: math.exp(logprob - self._logprobs[best]) for label, logprob in self._logprobs.items()}
        total = math.fsum(weights.values())
        return Classification(best, {label: weight / total for label, weight in weights.items()})


class Classifier:
    """Makes the tasks for one set of labels. Any thread may call it; an item that cannot run raises a JaxinferError."""

    def __init__(
        self, prompts: Prompts, labels: Any, template_args: Mapping[str, Any] | None = None, lora: Any = None
    ) -> None:
        self.prompts, self.labels, self.template_args = prompts, checked_labels(labels), template_args
        prompts.template.check_arguments(template_args, skip_reasoning=True)
        check_output_matrix(prompts)
        self.adapter = prompts.adapter(lora)

    def task(self, item: Any) -> Classifying:
        """For messages, text to continue, or token ids."""
        if is_conversation(item):
            prompt, endings = self._as_answers(item)
        elif self.template_args:
            raise InputError(ONLY_FOR_MESSAGES)
        else:
            prompt, endings = self._as_continuations(item)
            _warn_of_prefixes(dict(zip(self.labels, endings, strict=True)))
        self.prompts.check_ids(list(chain(prompt, *endings)))
        self.prompts.check_length(len(prompt) + max(map(len, endings)) - 1)
        return Classifying(prompt, dict(zip(self.labels, endings, strict=True))).with_adapter(self.adapter)

    def _as_answers(self, messages: Any) -> tuple[list[int], list[list[int]]]:
        """A label ends the turn, so "no" is not given the likelihood of "not sure" too."""
        chat = self.prompts.render(messages, None, self.template_args, skip_reasoning=True)
        template = self.prompts.template
        if chat.open_parts:
            wholes = [template.joined_ids(label, chat, ends_turn=True) for label in self.labels]
            if parted := _parted(chat.ids, wholes):
                return parted
        return chat.ids, [template.answer_ids(label, chat, ends_turn=True) for label in self.labels]

    def _as_continuations(self, item: Any) -> tuple[list[int], list[list[int]]]:
        ids, tokenizer = self.prompts.token_ids(item), self.prompts.tokenizer
        parts = tokenizer.controls.split(item) if isinstance(item, str) else []
        if parts:
            before, last = (parts[:-1], parts[-1]) if isinstance(parts[-1], str) else (parts, "")
            wholes = [tokenizer.encode_parts([*before, f"{last}{label}"], None) for label in self.labels]
            if parted := _parted(ids, wholes):
                return parted
        starts_text = isinstance(item, str) and not item
        return ids, [tokenizer.encode_parts([label], False, whole=starts_text) for label in self.labels]


def _parted(prompt: list[int], wholes: list[list[int]]) -> tuple[list[int], list[list[int]]] | None:
    """A label may merge with the prompt's last tokens. All are scored from the first token that any changes."""
    start = min(min(common_length(prompt, whole), len(whole) - 1) for whole in wholes)
    return (prompt[:start], [whole[start:] for whole in wholes]) if start else None


def checked_labels(labels: Any) -> list[str]:
    refuse_table(labels)
    if isinstance(labels, str | bytes | Mapping | set | frozenset) or not isinstance(labels, Iterable):
        raise InputError(f"labels must be a list of texts such as ['yes', 'no'], not {labels!r:.60}")
    listed = list(islice(labels, MAX_LABELS + 1))
    if not 2 <= len(listed) <= MAX_LABELS:
        raise InputError(f"classifying takes from 2 to {MAX_LABELS:,} labels")
    for label in listed:
        if not isinstance(label, str) or not label.strip():
            raise InputError(f"each label must be text that is not blank, not {label!r:.60}")
        check_encodable(label)
    label, count = Counter(listed).most_common(1)[0]
    if count > 1:
        raise InputError(f"the label {label!r:.60} is given {count} times; give each once")
    return list(map(str, listed))  # not NumPy's strings


def _warn_of_prefixes(endings: dict[str, list[int]]) -> None:
    for shorter, longer in pairwise(sorted(endings, key=endings.__getitem__)):
        if endings[longer][: len(endings[shorter])] == endings[shorter]:
            warn_once(
                f"the label {longer!r:.60} starts with {shorter!r:.60}, so after plain text it can never be the "
                "likelier; pass messages, or end each label with a newline"
            )
            return
