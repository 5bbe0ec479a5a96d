"""Asks the driver for llama.cpp's speed on a benchmark row."""

import os
import subprocess
from itertools import product
from typing import NamedTuple

from jaxinfer.tools.bench.rows import Row


class Setting(NamedTuple):
    cache: str
    flash: bool
    ubatch: int
    unified: bool  # whether the sequences share one cache
    repack: bool  # the weights, on a CPU

    def __str__(self) -> str:
        flags = [name for name in ("flash", "unified", "repack") if getattr(self, name)]
        return "+".join([self.cache, *flags]) + f"/{self.ubatch}"


def settings_for(row: Row, on_card: bool) -> list[Setting]:
    """The likely winner comes last, so that its cache need not be filled again. q4_0 values need flash attention."""
    caches = [("f16", False), ("q4_0", True), ("f16", True)]
    if not on_card and not row.depth:
        del caches[1]
    ubatches = [512, 2048] if on_card and row.kind == "prefill" and row.prompt > 512 else [512]
    unified = [True, False] if row.sequences > 1 else [False]
    repack = [False] if on_card else [False, True]
    return [Setting(*cache, *rest, repacks) for repacks, cache, *rest in product(repack, caches, ubatches, unified)]


class Peer:
    """The driver's process, which is started again after a setting has ended it."""

    def __init__(self, driver: str, model: str, on_card: bool, threads: int, steps: int) -> None:
        self.command = [driver, model, "gpu" if on_card else "cpu", str(threads)]
        self.on_card, self.steps, self.is_built = on_card, steps, os.path.exists(driver)
        self._process: subprocess.Popen[str] | None = None
        self._repack = False

    def measure(self, row: Row, setting: Setting) -> float | None:
        """Tokens a second; None if llama.cpp failed, for a reason that is in the log."""
        if self._process is None or setting.repack != self._repack:
            self.close()
            command, self._repack = [*self.command, str(int(setting.repack))], setting.repack
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        prompt = row.prompt if row.kind == "prefill" else 0
        numbers = setting.flash, setting.ubatch, setting.unified, row.sequences, row.depth, prompt, self.steps
        try:
            print(setting.cache, *map(int, numbers), file=self._process.stdin, flush=True)
            return float(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            self.close()
            return None

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None
