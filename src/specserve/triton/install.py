"""The Triton server inside NVIDIA's `nvidia-pytriton` wheel, and what it needs of this machine."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from specserve.core.errors import ConfigError
from specserve.triton import libpython


@dataclass(frozen=True)
class Install:
    root: Path  # the wheel's `tritonserver` folder
    libraries: tuple[Path, ...]

    @property
    def binary(self) -> Path:
        return self.root / "bin" / "tritonserver"

    def write_backends(self, folder: Path) -> None:
        """The wheel has a stub for each Python version, and Triton wants the right one beside the backend."""
        backend = folder / "python"
        shutil.copytree(self.root / "backends" / "python", backend)
        stub = shutil.copy(
            self.root / "python_backend_stubs" / libpython.VERSION / "triton_python_backend_stub", backend
        )
        Path(stub).chmod(0o755)

    def environment(self) -> dict[str, str]:
        def before(name: str, *folders: Path) -> str:
            return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

        return {
            **os.environ,
            "PATH": before("PATH", Path(sys.executable).parent),  # how the stub finds this environment
            "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *self.libraries),
        }


def find_install() -> Install:
    system, machine = platform.system(), platform.machine()
    package = find_spec("pytriton")
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise ConfigError(
            f"there is no Triton binary for {system} on {machine}, only for Linux on x86_64 and aarch64; "
            "use a Linux machine or container, or the in-process LLM class"
        )
    if package is None or package.origin is None:
        raise ConfigError(
            "the Triton binary is not installed: pip install nvidia-pytriton==0.7.0 (needs glibc 2.35)"
        )
    root = Path(package.origin).parent / "tritonserver"
    if not (root / "python_backend_stubs" / libpython.VERSION).is_dir():
        raise ConfigError(
            f"the Triton binary has no backend for Python {libpython.VERSION}; use 3.11 or 3.12"
        )
    libraries = [root.parent.parent / "nvidia_pytriton.libs"]
    if folder := libpython.find_folder():
        libraries.append(folder)
    elif sys.version_info < (3, 13):  # that stub brings its own
        raise ConfigError(
            f"Triton needs {libpython.NAME}, which this Python lacks; "
            f"on Debian or Ubuntu, install libpython{libpython.VERSION}"
        )
    return Install(root, tuple(libraries))
