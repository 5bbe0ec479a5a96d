"""Builds llama.cpp and its driver, or restores a build that an earlier run saved."""

import hashlib
import io
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from gpu_check.llama.source import trim
from gpu_check.worker import Events, Result
from jaxinfer.errors import InputError

PART_BYTES = 15 * 2**20  # some hosts hand back only small files
_HERE = Path(__file__).parent


def provide(folder: str, source: str | None, saved: list[str], save_in: str | None, cuda: bool) -> Events:
    """Leaves the driver in `folder`/bin. A build that was stopped goes on from where it was."""
    started, root = time.monotonic(), Path(folder)
    if saved:
        restore([Path(part) for part in saved], root)
    elif source:
        os.nice(10)  # the checks come first
        build = configure(Path(source), root, cuda)
        subprocess.run(["cmake", "--build", build, "--parallel", str(os.cpu_count())], check=True)
        shutil.rmtree(root / "bin", ignore_errors=True)
        shutil.copytree(build / "bin", root / "bin", symlinks=True)
    else:
        raise InputError("there is no llama.cpp; run from a bundle, or give --llama-source or --llama-build")
    text = f"{'restored' if saved else 'built'} in {time.monotonic() - started:.0f} s"
    if save_in and not saved:
        text += f", and saved as {', '.join(part.name for part in save(root, Path(save_in)))}"
    yield Result("build", "llama.cpp", "", text)


def configure(source: Path, root: Path, cuda: bool, *more_options: str) -> Path:
    """Returns the build folder. `source` is the sdist, or what `trim` made of it."""
    home = root / hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    home.mkdir(parents=True, exist_ok=True)
    if not (home / "source").exists():
        if source.suffix != ".xz":
            trim(source, source := home / "trimmed.tar.xz")
        shutil.unpack_archive(source, home / "draft", filter="data")
        (home / "draft").rename(home / "source")
    build = home / ("cuda" if cuda else "cpu")
    options = [f"-DLLAMA_SOURCE={home / 'source'}", "-DCMAKE_BUILD_TYPE=Release", f"-DGGML_CUDA={int(cuda)}"]
    if cuda:
        options += [f"-DCUBLAS_WHEEL={_cublas_wheel()}", *more_options]
    subprocess.run(["cmake", "-S", _HERE, "-B", build, "-G", "Ninja", *options], check=True)
    return build


def _cublas_wheel() -> str:
    headers = (header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cublas_v2.h"))
    return next((str(header.parents[1]) for header in headers), "")


def save(root: Path, folder: Path) -> list[Path]:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:xz", preset=1) as files:
        files.add(root / "bin", "bin")
    data, parts = archive.getvalue(), []
    for start in range(0, len(data), PART_BYTES):
        parts.append(folder / f"llama-build.{len(parts):02}")
        parts[-1].write_bytes(data[start : start + PART_BYTES])
    return parts


def restore(parts: list[Path], root: Path) -> None:
    try:
        archive = lzma.decompress(b"".join(part.read_bytes() for part in sorted(parts)))
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            shutil.rmtree(root / "bin", ignore_errors=True)
            files.extractall(root, filter="data")
    except (lzma.LZMAError, tarfile.TarError) as error:
        raise InputError(f"--llama-build needs every llama-build.* part of one build ({error})") from None
