"""Starts the constraint that a request asks for."""

from jaxinfer.sampling_params import SamplingParams
from jaxinfer.text.reply import ReplyFormat
from jaxinfer.text.tokenizer import Tokenizer


class Constraints:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size

    def start(self, params: SamplingParams, reply: ReplyFormat) -> None:
        return None
