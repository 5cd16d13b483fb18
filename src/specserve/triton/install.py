"""Finds Triton in NVIDIA's container, or in the `nvidia-pytriton` wheel, which holds Triton 2.51."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from specserve.core.errors import ConfigError
from specserve.triton import libpython

HOME_VARIABLE = "SPECSERVE_TRITON_HOME"


@dataclass(frozen=True)
class Install:
    root: Path  # It holds bin/ and backends/.
    stub: Path | None = None  # The wheel has one for each Python version, outside its backend's folder.
    libraries: tuple[Path, ...] = ()

    @property
    def binary(self) -> Path:
        return self.root / "bin" / "tritonserver"

    def backends(self, scratch: Path) -> Path:
        """Returns the backend directory, which is put together in `scratch` if need be."""
        if self.stub is None:
            return self.root / "backends"
        shutil.copytree(self.root / "backends" / "python", scratch / "python")
        Path(shutil.copy(self.stub, scratch / "python")).chmod(0o755)
        return scratch

    def environment(self) -> dict[str, str]:
        def before(name: str, *folders: Path) -> str:
            return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

        return {
            **os.environ,
            "PATH": before("PATH", Path(sys.executable).parent),  # The stub finds this environment by PATH.
            "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *self.libraries),
        }


def find_install(runtime: str = "native") -> Install:
    system, machine = platform.system(), platform.machine()
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        raise ConfigError(
            f"there is no Triton binary for {system} on {machine}, only for Linux on x86_64 and aarch64; "
            "use `docker compose up`, or the in-process LLM class"
        )
    for path in (__file__, sys.prefix):
        if not path.isascii():
            raise ConfigError(
                f"Triton cannot import from {path}, as the path is not ASCII; install elsewhere"
            )
    container = Install(Path(os.environ.get(HOME_VARIABLE, "/opt/tritonserver")))
    if runtime == "tensorrt_llm":
        if not (container.root / "backends" / "tensorrtllm").is_dir():
            raise ConfigError(
                f"runtime tensorrt_llm needs Triton's tensorrtllm backend, which is not in {container.root}; "
                "use `docker compose up gpu`"
            )
        return container
    package = find_spec("pytriton")
    if package is None or package.origin is None:
        if container.binary.exists():
            return container
        raise ConfigError(
            "the Triton binary is not installed: pip install nvidia-pytriton==0.7.0 (needs glibc 2.35)"
        )
    return _from_wheel(Path(package.origin).parent)


def _from_wheel(package: Path) -> Install:
    root = package / "tritonserver"
    stub = root / "python_backend_stubs" / libpython.VERSION / "triton_python_backend_stub"
    if not stub.exists():
        raise ConfigError(
            f"the Triton binary has no backend for Python {libpython.VERSION}; use 3.11 or 3.12"
        )
    libraries = [package.parent / "nvidia_pytriton.libs"]
    if folder := libpython.find_folder():
        libraries.append(folder)
    elif sys.version_info < (3, 13):  # The stub for Python 3.13 brings its own library.
        raise ConfigError(
            f"Triton needs {libpython.NAME}, which this Python lacks; "
            f"on Debian or Ubuntu, install libpython{libpython.VERSION}"
        )
    return Install(root, stub, tuple(libraries))
