"""A folder that passes for NVIDIA's container, and checkpoints of heads in their published layouts."""

import json
import os
import shlex
import sys
from pathlib import Path

import torch
import yaml

from specserve.triton.install import find_install
from support import Served, specserve

HERE = Path(__file__).parent


class Machine:
    def __init__(self, folder, gpus="80", version="1.2.1", backend="backend"):
        self.folder = folder = Path(folder)
        self.engines = folder / "engines"
        tools = f"exec {shlex.join([sys.executable, '-S', str(HERE / 'tools.py')])}"
        for name in ("trtllm-build", "nvidia-smi", "mpirun"):
            self._write(f"bin/{name}", f'#!/bin/sh\n{tools} {name} "$@"\n')
        for path in ("models/core/llama", "medusa", "eagle"):
            program = f"import runpy, sys\nsys.argv[1:1] = [{Path(path).name!r}]\n"
            self._write(
                f"examples/{path}/convert_checkpoint.py",
                f"{program}runpy.run_path({str(HERE / 'tools.py')!r}, run_name='__main__')\n",
            )
        self._write(
            f"site/tensorrt_llm-{version}.dist-info/METADATA", f"Name: tensorrt_llm\nVersion: {version}\n"
        )

        wheel = find_install()
        wheel.backends(folder / "triton/backends")
        (folder / "triton/bin").mkdir()
        (folder / "triton/bin/tritonserver").symlink_to(wheel.binary)
        model = f"import sys\nsys.path.append({str(HERE.parent)!r})\n"
        model += f"from standin.{backend} import TritonPythonModel\n"
        self._write("triton/backends/tensorrtllm/model.py", model)

        self.environment = wheel.environment() | {
            "PYTHONPATH": str(folder / "site"),
            "SPECSERVE_TRITON_HOME": str(folder / "triton"),
            "SPECSERVE_TRTLLM_EXAMPLES": str(folder / "examples"),
            "STANDIN_GPUS": gpus,
            "STANDIN_LOG": str(folder / "calls.jsonl"),
        }
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.environment["PATH"] = f"{folder / 'bin'}{os.pathsep}{self.environment['PATH']}"

    def configure(self, **settings):
        """Writes the configuration file, and returns its path."""
        values = {"runtime": "tensorrt_llm", "engine_dir": self.engines, **settings}
        self._write("config.yaml", yaml.safe_dump(json.loads(json.dumps(values, default=str))))
        return self.folder / "config.yaml"

    def run(self, *arguments, **variables):
        return specserve(
            *arguments, "--config=config.yaml", cwd=self.folder, env=self.environment | variables
        )

    def build_and_serve(self, **settings):
        self.configure(**settings)
        result = self.run("build")
        assert result.returncode == 0, result.stderr
        return Served(self.folder, "--config=config.yaml", environment=self.environment)

    def calls(self):
        """The tools' calls since the last look."""
        log = self.folder / "calls.jsonl"
        lines = log.read_bytes().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return list(map(json.loads, lines))

    def _write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        path.chmod(0o755)


def medusa_tensors(hidden, vocab, heads=5, layers=1):
    tensors = {}
    for head in range(heads):
        for layer in range(layers):
            tensors[f"{head}.{layer}.linear.weight"] = torch.zeros(hidden, hidden)
            tensors[f"{head}.{layer}.linear.bias"] = torch.zeros(hidden)
        if vocab:
            tensors[f"{head}.{layers}.weight"] = torch.zeros(vocab, hidden)
    return tensors


def save_medusa(folder, *shape, **counts):
    """As FasterDecoding publishes them, with a config.json that miscounts the heads."""
    folder.mkdir()
    torch.save(medusa_tensors(*shape, **counts), folder / "medusa_lm_head.pt")
    (folder / "config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}', encoding="utf-8")
    return {"method": "medusa", "model": str(folder)}


def save_eagle(folder, hidden, vocab, without=("fc.bias",), **config):
    """As the EAGLE authors publish a head for Llama 3: with no bias."""
    folder.mkdir()
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"} | {
        "post_attention_layernorm": (hidden,)
    }
    layer |= {"mlp.gate_proj": (8, hidden), "mlp.up_proj": (8, hidden), "mlp.down_proj": (hidden, 8)}
    shapes = {"embed_tokens.weight": (vocab, hidden), "fc.weight": (hidden, 2 * hidden), "fc.bias": (hidden,)}
    shapes |= {f"layers.0.{name}.weight": shape for name, shape in layer.items()}
    tensors = {
        name: torch.ones(shape, dtype=torch.float16) for name, shape in shapes.items() if name not in without
    }
    torch.save(tensors, folder / "pytorch_model.bin")
    sizes = {"hidden_size": hidden, "intermediate_size": 8, "vocab_size": vocab, "num_attention_heads": 3}
    values = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, "bias": False, **sizes, **config}
    (folder / "config.json").write_text(json.dumps(values), encoding="utf-8")
    return {"method": "eagle", "model": str(folder)}
