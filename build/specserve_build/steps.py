"""Builds one engine, unless it is there already. Its folder holds a finished engine or does not exist."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console

from specserve.core.errors import SpecserveError
from specserve_build.recipes import Recipe
from specserve_build.sources import Source

_STAMP = "specserve-inputs.json"
_LOG_LINES = 40


def ensure_engine(recipe: Recipe, source: Source, toolchain: str) -> None:
    """`toolchain` names the TensorRT-LLM version and the kind of GPU, to both of which an engine is bound."""
    stamp = _describe_inputs(recipe, source, toolchain)
    expected = ["config.json", *(f"rank{rank}.engine" for rank in range(recipe.ranks))]
    if _has(recipe.folder, [_STAMP, *expected]) and (recipe.folder / _STAMP).read_bytes() == stamp:
        print(f"{recipe.name}: up to date", flush=True)
        return
    started, engine = time.monotonic(), recipe.work / "engine"
    shutil.rmtree(recipe.work, ignore_errors=True)
    recipe.work.mkdir()
    try:
        source.stage(recipe.work)
        _run(recipe, "convert", recipe.convert_command(), recipe.work / "checkpoint", ["config.json"])
        source.mend(recipe.work / "checkpoint")
        _run(recipe, "compile", recipe.build_command(), engine, expected)
        (engine / _STAMP).write_bytes(stamp)
        if recipe.folder.exists():
            recipe.folder.rename(recipe.work / "replaced")
        engine.rename(recipe.folder)
    finally:
        shutil.rmtree(recipe.work, ignore_errors=True)  # A converted checkpoint is as large as the model.
    print(f"{recipe.name}: built in {time.monotonic() - started:.0f} s", flush=True)


def _describe_inputs(recipe: Recipe, source: Source, toolchain: str) -> bytes:
    def identity(path: Path) -> list[object]:
        real = path.resolve()
        return [str(real), real.stat().st_size, real.stat().st_mtime_ns]

    commands = [
        [part.replace(str(recipe.root), "") for part in command]
        for command in (recipe.convert_command(), recipe.build_command())
    ]
    files = list(map(identity, source.files()))
    inputs = {"version": 1, "toolchain": toolchain, "commands": commands, "files": files}
    if source.overrules_tie:
        inputs["output_layer"] = "stored"
    return json.dumps(inputs, indent=1).encode()


def _run(recipe: Recipe, step: str, command: list[str], output: Path, expected: list[str]) -> None:
    log = recipe.root / "logs" / f"{recipe.name}-{step}.log"
    log.parent.mkdir(exist_ok=True)
    print(f"{recipe.name}: {step}, logging to {log}", flush=True)
    with log.open("wb") as file, Console(stderr=True).status(f"{recipe.name}: {step}"):
        file.write(f"$ {shlex.join(command)}\n".encode())
        file.flush()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
        try:
            code = process.wait()
        finally:  # After an interrupt, the command's workers would keep the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if code or not _has(output, expected):
        tail = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
        print(*tail, sep="\n", file=sys.stderr)
        cause = f"exited with code {code}" if code else f"did not write {' and '.join(expected)}"
        raise SpecserveError(f"{recipe.name}: {step} {cause}; the whole log is {log}")


def _has(folder: Path, names: list[str]) -> bool:
    return all((folder / name).is_file() for name in names)
