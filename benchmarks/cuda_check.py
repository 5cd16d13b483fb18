"""Checks and times the native runtime on a GPU, with no downloads, and writes cuda-check/report.md.

    scripts/cuda_check.sh

Each part runs in a process of its own, within a limit, and those add up to under eight minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [f"tests/engine/test_{name}.py" for name in ("device", "kernels", "backends", "cuda")]


def parts(options: argparse.Namespace) -> dict[str, tuple[int, list[str]]]:
    """Each has its limit in seconds, and its arguments for Python."""
    timing = ["benchmarks/cuda_speed.py", f"--device={options.device}", f"--shape={options.shape}"]
    on_gpu = "(cuda or test_kernels) and not real" if options.device != "cpu" else "test_kernels and noise"
    return {
        "The backend's tests, with each method": (140, ["-m", "pytest", "-q", "-n4", *TESTS, "-k", on_gpu]),
        "Passes and steps, on random weights": (100, [*timing, "passes"]),
        "`off` against the baseline, on random weights": (120, [*timing, "baseline"]),
        "SmolLM2-135M and its heads, through Triton": (70, [*timing, "served"]),
    }


def run(arguments: list[str], seconds: int) -> tuple[str, str]:
    """Gives the verdict and the output. `timeout` signals the whole group, so no server is left."""
    command = ["timeout", "--kill-after=2", str(seconds), sys.executable, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    verdicts = {0: "passed", **dict.fromkeys([124, 137, -9], f"FAILED to end within {seconds} s")}
    return verdicts.get(done.returncode, "FAILED"), done.stdout.decode(errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--shape", default="auto", help="8b, 1b or tiny; by default 8b for the passes, if it fits"
    )
    parser.add_argument("--out", type=Path, default=Path("cuda-check"))
    options = parser.parse_args()
    verdict, machine = run(["benchmarks/cuda_speed.py", f"--device={options.device}", "machine"], 30)
    if verdict != "passed":
        sys.exit(machine.strip())
    options.out.mkdir(parents=True, exist_ok=True)
    report, failures = options.out / "report.md", 0
    text = f"# CUDA check\n\n{date.today()}: {machine.strip()}\n"
    for number, (name, (seconds, arguments)) in enumerate(parts(options).items(), 1):
        print(name, end=": ", flush=True)
        started, (verdict, output) = time.monotonic(), run(arguments, seconds)
        print(outcome := f"{verdict}, in {time.monotonic() - started:.0f} s")
        (options.out / f"{number}.log").write_text(output, encoding="utf-8")
        text += f"\n## {name}: {outcome}\n\n" + "".join(f"    {line}\n" for line in output.splitlines()[-40:])
        report.write_text(text, encoding="utf-8")
        failures += verdict != "passed"
    print(f"{failures} parts failed. The report is {report}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
