"""llama.cpp through its C API (`pip install '.[bench]'`), as the other scripts use it."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

try:
    import llama_cpp as lc
except ImportError:
    sys.exit("This script compares with llama.cpp: pip install '.[bench]'")

CACHE_TYPES = {"f16": lc.GGML_TYPE_F16, "q8_0": lc.GGML_TYPE_Q8_0, "q4_0": lc.GGML_TYPE_Q4_0}
CHUNK = 512  # llama.cpp's default physical batch
_LOG_LEVEL_ERROR = 4


@lc.llama_log_callback
def _log_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _LOG_LEVEL_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


class PeerModel:
    """llama.cpp's tiled matmul declines repacked weights, so its prefill can be faster with `repack=False`."""

    def __init__(self, path: Path, *, mmap: bool = True, repack: bool = True, vocab_only: bool = False) -> None:
        lc.llama_log_set(_log_errors, None)
        lc.llama_backend_init()
        params = lc.llama_model_default_params()
        params.n_gpu_layers = 0
        params.use_extra_bufts, params.vocab_only = repack, vocab_only
        params.load_mode = lc.LLAMA_LOAD_MODE_MMAP if mmap else lc.LLAMA_LOAD_MODE_NONE
        self.handle = lc.llama_model_load_from_file(bytes(path), params)
        if not self.handle:
            sys.exit(f"llama.cpp cannot load {path}")
        self.is_recurrent = lc.llama_model_is_hybrid(self.handle)
        self.vocab = lc.llama_model_get_vocab(self.handle)
        self.vocab_size = lc.llama_vocab_n_tokens(self.vocab)
        self.bos = lc.llama_vocab_bos(self.vocab) if lc.llama_vocab_get_add_bos(self.vocab) else None

    def close(self) -> None:
        lc.llama_model_free(self.handle)

    def encode(self, text: str) -> list[int]:
        """No BOS, and no parsing of control tokens."""
        data = text.encode()
        ids = (lc.llama_token * (len(data) + 8))()
        return ids[: lc.llama_tokenize(self.vocab, data, len(data), ids, len(ids), False, False)]


class PeerContext:
    """A cache for `sequences` sequences of up to `length` tokens each."""

    def __init__(
        self,
        model: PeerModel,
        *,
        length: int,
        threads: int,
        sequences: int = 1,
        cache: str = "f16",
        flash: bool = True,
        unified: bool = False,
    ) -> None:
        params = lc.llama_context_default_params()
        params.n_ctx = -(-length // 256) * 256 * sequences
        params.n_batch = params.n_ubatch = CHUNK
        params.n_seq_max = sequences
        params.n_threads = params.n_threads_batch = threads
        params.type_k = CACHE_TYPES[cache]
        params.type_v = CACHE_TYPES[cache if flash else "f16"]  # quantized values need flash attention
        params.flash_attn_type = lc.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash else lc.LLAMA_FLASH_ATTN_TYPE_DISABLED
        params.kv_unified = unified
        self.model = model
        self.handle = lc.llama_init_from_model(model.handle, params)
        if not self.handle:
            sys.exit(f"llama.cpp cannot make a {cache} cache of {sequences} x {length} tokens")
        self._batch = lc.llama_batch_init(CHUNK, 0, 1)

    def close(self) -> None:
        lc.llama_batch_free(self._batch)
        lc.llama_free(self.handle)

    def clear(self) -> None:
        lc.llama_memory_clear(lc.llama_get_memory(self.handle), False)

    def truncate(self, length: int) -> None:
        """With `model.is_recurrent`, only to nothing."""
        if length:
            lc.llama_memory_seq_rm(lc.llama_get_memory(self.handle), -1, length, -1)
        else:
            lc.llama_memory_clear(lc.llama_get_memory(self.handle), False)

    def forward(self, rows: Sequence[tuple[int, int, int]], outputs: int) -> np.ndarray:
        """Runs (token, position, sequence) rows. The last `outputs` rows' logits are valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (token, position, sequence) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position, 1
            batch.seq_id[i][0] = sequence
            batch.logits[i] = i >= len(rows) - outputs
        if status := lc.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        if not outputs:
            return np.empty((0, self.model.vocab_size), np.float32)
        return np.ctypeslib.as_array(lc.llama_get_logits(self.handle), (outputs, self.model.vocab_size))

    def prefill(self, prompt: Sequence[int], start: int = 0, sequence: int = 0) -> int:
        """Returns the most likely next token."""
        rows = [(token, position, sequence) for position, token in enumerate(prompt, start)]
        for first in range(0, len(rows), CHUNK):
            logits = self.forward(rows[first : first + CHUNK], outputs=int(first + CHUNK >= len(rows)))
        return int(logits.argmax())

    def logits(self, window: np.ndarray) -> Iterator[np.ndarray]:
        """Every position's logits, chunk by chunk, from an empty cache."""
        self.clear()
        rows = [(int(token), position, 0) for position, token in enumerate(window)]
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            yield self.forward(chunk, len(chunk))


def first_token(path: str, prompt: str, threads: int, mmap: bool, repack: bool) -> int:
    """All that a new process does before its first token."""
    model = PeerModel(Path(path), mmap=mmap, repack=repack)
    return PeerContext(model, length=CHUNK, threads=threads).prefill(model.encode(prompt))
