"""A reply that a test writes, token by token, under a request's masks."""

from functools import cache

import numpy as np
import pytest

from jaxinfer.grammar import masks
from jaxinfer.grammar.choice import ChoiceSampler
from jaxinfer.grammar.constraints import Constraints
from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.chat.template import ChatTemplate
from jaxinfer.text.reply.output import Output
from tests.text.vocabularies import TEMPLATES, byte_tokenizer, real_tokenizer, user


@cache
def constraints(vocabulary):
    tokenizer = byte_tokenizer() if vocabulary == "bytes" else real_tokenizer(vocabulary)
    return Constraints(tokenizer, tokenizer.vocab_size + 5)  # models pad their vocabulary


class Reply:
    def __init__(self, template=None, vocabulary="bytes", tools=None, template_args=None, begun=(), **settings):
        shared = constraints(vocabulary)
        self.tokenizer, self.vocab_size = shared.tokenizer, shared.vocab_size
        ids, form = self.tokenizer.encode("Hi"), None
        if template:
            prompt = ChatTemplate(self.tokenizer, TEMPLATES[template]).prompt(
                [user("Hi"), *begun], tools, template_args
            )
            ids, form = prompt.ids, prompt.reply
        self.sampler = ChoiceSampler(SamplingParams(**settings).resolved(), 0, ids, shared, form)
        self.output = Output(self.tokenizer, ids, reply=form)

    def allowed(self):
        mask = self.sampler.mask()
        if mask is None:
            return np.arange(self.vocab_size)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.vocab_size])

    def push(self, token):
        self.sampler.accept(token)
        self.output.push(int(token))
        assert self.sampler.error is None

    def write(self, text):
        """Whether the masks allow all of `text`."""
        for token in self.tokenizer.encode_parts(self.tokenizer.controls.split(text), False, whole=False):
            if (mask := self.sampler.mask()) is not None and not masks.allows(mask, token):
                return False
            self.push(token)
        return True

    def wander(self, seed):
        rng = np.random.default_rng(seed)
        for _ in range(20_000):
            self.push(token := rng.choice(self.allowed()))
            if self.sampler.complete or self.sampler.ends_turn(token):
                self.output.finish()
                return self.output
        pytest.fail("the reply does not end")
