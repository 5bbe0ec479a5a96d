"""The bundle's entry point: unpacks it into the work folder and runs the check there. It needs only Python."""

import argparse
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

DEFAULT_WORK = Path(tempfile.gettempdir(), f"jaxinfer-gpu-check-{os.getuid()}")


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--work", type=Path, default=DEFAULT_WORK)
    work = parser.parse_known_args()[0].work.expanduser().resolve()
    work.mkdir(mode=0o700, parents=True, exist_ok=True)
    if work.stat().st_uid != os.getuid():
        sys.exit(f"{work} belongs to another user; name a folder of yours with --work")
    # Always the same folder: a kernel's source path is part of its key in the compile cache.
    root = work / "unpacked-bundle"
    shutil.rmtree(root, ignore_errors=True)
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        bundle.extractall(root)
    for wheel in root.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as files:
            files.extractall(root / "site")
    paths = [str(root), str(root / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, str(root / "scripts" / "gpu_check.py"), *sys.argv[1:]]
    os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": os.pathsep.join(paths)})


if __name__ == "__main__":
    main()
