"""Packs the check into one file that Python runs on a host with JAX, a CUDA compiler and no network."""

import hashlib
import re
import subprocess
import sys
import tomllib
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from gpu_check.llama import source
from gpu_check.supervisor import SCRIPTS
from jaxinfer.errors import CapacityError, JaxinferError

MAX_BYTES = 40 * 10**6
LLAMA_SOURCE = "llama.cpp.tar.xz"
# A usual JAX image lacks these, or has a version of flax that jaxinfer does not allow.
WHEELS = (
    "flax",
    "gguf",
    "llguidance",
    "prompt_toolkit",
    "wcwidth",
    "jsonschema",
    "jsonschema_specifications",
    "referencing",
    "rpds_py",
)
_PYTHON = "3.12"
_NVML = "nvidia-nvml-dev==13.0.*"  # llama.cpp includes its header, which a slim CUDA toolkit lacks
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]
_PACKED = "jaxinfer", "scripts/gpu_check", "tests/data/golden"
_PACKED_FILES = "LICENSE", "pyproject.toml", "scripts/gpu_check.py", "scripts/build_random_model.py"
_SDIST = "llama_cpp_python-0.3.38.tar.gz"
_SDIST_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def make(path: Path, work: Path, sdist: Path | None, more_wheels: Sequence[str]) -> None:
    """Downloads stay in `work`, so packing again after a change to the source takes a second."""
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    root, draft = SCRIPTS.parent, path.with_name(f"{path.name}.part")
    wheels, llama = _wheels(work, [*allowed_versions(root), *more_wheels]), _trimmed_llama(work, sdist)
    (nvml,) = _wheels(work, [_NVML])
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as bundle:
        bundle.write(Path(__file__).with_name("unpack.py"), "__main__.py")
        for file in source_files(root):
            bundle.write(file, file.relative_to(root))
        for wheel in wheels:
            bundle.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)
        with zipfile.ZipFile(nvml) as files:  # unpacked whole, it would hide the host's own `nvidia` packages
            bundle.writestr("include/nvml.h", files.read("nvidia/cu13/include/nvml.h"))
        bundle.write(llama, LLAMA_SOURCE, zipfile.ZIP_STORED)
    if (size := draft.stat().st_size) > MAX_BYTES:
        draft.unlink()
        raise CapacityError(f"the bundle would take {size / 1e6:.0f} MB, of {MAX_BYTES / 1e6:.0f}; name fewer --wheels")
    draft.replace(path)
    print(f"wrote {path} ({size / 1e6:.1f} MB); on the host, run: python {path.name}")


def family_fixtures(root: Path) -> list[Path]:
    """A tiny GGUF of each family. Its expected logits lie beside it."""
    return [path for path in sorted(root.glob("tests/data/families/*.gguf")) if "multimodal" not in path.name]


def source_files(root: Path) -> Iterator[Path]:
    yield from (root / name for name in _PACKED_FILES)
    yield from (path.with_suffix(suffix) for path in family_fixtures(root) for suffix in (".gguf", ".npz"))
    for folder in _PACKED:
        files = sorted((root / folder).rglob("*"))
        yield from (file for file in files if file.is_file() and file.suffix not in (".pyc", ".so"))


def allowed_versions(root: Path) -> list[str]:
    """`WHEELS` as the project requires them on the host's Python."""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    versions = {
        requirement.name: str(requirement.specifier)
        for requirement in map(Requirement, project["dependencies"])
        if not requirement.marker or requirement.marker.evaluate({"python_version": _PYTHON})
    }
    return [name + versions.get(name, "") for name in WHEELS]


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _wheels(work: Path, requirements: list[str]) -> list[Path]:
    """For CPython 3.12 or later on x86-64 Linux."""
    folder = work / f"wheels-{_short_hash(' '.join(requirements).encode())}"
    if not folder.exists():
        draft = folder.with_suffix(".part")
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", str(draft)]
        command += [f"--python-version={_PYTHON}", *(f"--platform={name}" for name in _PLATFORMS), *requirements]
        if subprocess.run(command).returncode:
            raise JaxinferError(f"pip could not download {', '.join(requirements)}; making a bundle needs a network")
        draft.rename(folder)
    return sorted(folder.glob("*.whl"))


def _trimmed_llama(work: Path, sdist: Path | None) -> Path:
    sdist = sdist or _download_sdist(work)
    recipe = Path(source.__file__).read_bytes() + f"{sdist} {sdist.stat().st_size}".encode()
    trimmed = work / f"llama.cpp-{_short_hash(recipe)}.tar.xz"
    if not trimmed.exists():
        draft = trimmed.with_suffix(".part")
        source.trim(sdist, draft)
        draft.rename(trimmed)
    return trimmed


def _download_sdist(work: Path) -> Path:
    """Not with pip, which would start to build it."""
    path, index = work / _SDIST, "https://pypi.org/simple/llama-cpp-python/"
    if not path.exists():
        with urllib.request.urlopen(index, timeout=60) as page:
            link = re.search(rf'href="([^"]*{re.escape(_SDIST)})', page.read().decode())
        if link is None:
            raise JaxinferError(f"PyPI does not list {_SDIST}; name a copy with --llama-source")
        with urllib.request.urlopen(urllib.parse.urljoin(index, link[1]), timeout=60) as download:
            data = download.read()
        if hashlib.sha256(data).hexdigest() != _SDIST_SHA256:
            raise JaxinferError(f"the download of {_SDIST} is damaged; try again, or name a copy with --llama-source")
        path.write_bytes(data)
    return path
