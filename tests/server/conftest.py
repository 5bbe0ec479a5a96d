import pytest

from jaxinfer import LLM
from jaxinfer.grammar import masks
from jaxinfer.grammar.choice import ChoiceSampler
from tests.text.vocabularies import TEMPLATES
from tests.tiny_models import write_folder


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


@pytest.fixture(scope="session")
def reasoner(tmp_path_factory):
    """Qwen3's template, which has reasoning and tools, on tiny random weights whose tokens are bytes."""
    weights = write_folder(tmp_path_factory.mktemp("reasoner"), max_position_embeddings=2048)
    with LLM(weights, chat_template=TEMPLATES["qwen3"], max_batch=2, progress=False) as llm:
        yield llm
