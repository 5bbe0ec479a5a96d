"""What other jobs wait for. Each product appears whole or not at all, so a later run can trust it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from build_random_model import build

from gpu_check.shapes import ALL_SHAPES
from gpu_check.supervisor import SCRIPTS


def random_model(shape: str, path: str) -> None:
    if not os.path.exists(path):
        build(ALL_SHAPES[shape], Path(f"{path}.part"))
        os.replace(f"{path}.part", path)


def cpu_library(path: str) -> None:
    """The source is copied only when it differs, so that a newly unpacked bundle does not compile it all again."""
    original, source = SCRIPTS.parent / "jaxinfer" / "cpu" / "src", Path(path).with_name("cpu-source")
    files = {file.relative_to(original): file.read_bytes() for file in original.rglob("*") if file.is_file()}
    if files != {file.relative_to(source): file.read_bytes() for file in source.rglob("*") if file.is_file()}:
        shutil.rmtree(source, ignore_errors=True)
        shutil.copytree(original, source, copy_function=shutil.copy)
    folder = source.with_name("cpu-build")
    options = ["-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", "-S", source, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    os.replace(shutil.copy(folder / Path(path).name, f"{path}.part"), path)
