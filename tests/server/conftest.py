import pytest

from jaxinfer.grammar import masks
from jaxinfer.grammar.choice import ChoiceSampler


@pytest.fixture
def force(server, monkeypatch):
    """Makes every reply start with a text, as far as its own constraint allows. Returns the prompts that it meets."""
    own_mask, prompts, tokenizer = ChoiceSampler.mask, [], server.engine.prompts.tokenizer

    def start_with(text):
        script = tokenizer.encode_parts(tokenizer.controls.split(text), False, whole=False)

        def mask(sampler, drafted=0):
            allowed, written = own_mask(sampler, drafted), len(sampler.generated)
            if not written:
                prompts.append(b"".join(map(tokenizer.token_bytes, sampler.prompt_ids)).decode())
            if written >= len(script):
                return allowed
            forced = masks.only([script[written]], server.engine.prompts.vocab_size)
            return forced if allowed is None else forced & allowed

        monkeypatch.setattr(ChoiceSampler, "mask", mask)
        return prompts

    monkeypatch.setattr(ChoiceSampler, "lookahead", 1)
    monkeypatch.setattr(ChoiceSampler, "can_speculate", False)
    return start_with
