"""Finds Python's shared library. Without it, Triton 2.51 hangs and says nothing.

scripts/setup.sh runs this file before anything is installed, so it uses the standard library alone.
"""

import sys
import sysconfig
from pathlib import Path

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
NAME = f"libpython{VERSION}.so.1.0"


def find_folder() -> Path | None:
    libdir = Path(sysconfig.get_config_var("LIBDIR") or "/usr/lib")
    folders = (libdir, libdir / (sysconfig.get_config_var("MULTIARCH") or ""), Path(sys.base_prefix, "lib"))
    return next((folder for folder in folders if (folder / NAME).exists()), None)


if __name__ == "__main__":
    sys.exit(find_folder() is None)
