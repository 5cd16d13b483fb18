"""Fake executables: trtllm-build, the three converters, nvidia-smi and mpirun. Run as `tools.py NAME ARGS`.

They take only the recorded flags, note each call in $STANDIN_LOG, and leave files like the real ones'.
STANDIN_FAULT makes one of them go wrong, as in `medusa:fail`, `trtllm-build:hang` or `llama:nothing`.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

CONTRACT = json.loads(Path(__file__).with_name("contract.json").read_bytes())


def parser(tool):
    flags = argparse.ArgumentParser(prog=tool, allow_abbrev=False)
    for flag, kind in CONTRACT[tool].items():
        if kind == "switch":
            flags.add_argument(flag, action="store_true")
        elif isinstance(kind, list):
            flags.add_argument(flag, choices=list(map(str, kind)))
        else:
            flags.add_argument(flag, type={"int": int, "float": float}.get(kind, str))
    return flags


def shapes(folder):
    """From the safetensors headers."""
    found = {}
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        found |= {name: entry["shape"] for name, entry in header.items() if name != "__metadata__"}
    return found


def write_tensors(path, names):
    entries = {
        name: {"dtype": "F32", "shape": [1], "data_offsets": [4 * at, 4 * at + 4]}
        for at, name in enumerate(names)
    }
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4 * len(names)))


def convert(tool, options):
    model = Path(options.model_dir)
    config = json.loads((model / "config.json").read_bytes())
    body = next(path for path in sorted(model.iterdir()) if path.suffix in (".safetensors", ".bin"))
    converted = {"source": str(body.readlink()), "vocab_size": config["vocab_size"], "ranks": options.tp_size}
    converted |= {"rotary_base": config["rope_theta"], "rotary_scaling": config["rope_scaling"]}
    if tool != "llama":
        assert "lm_head.weight" in shapes(model)
        converted["rotary_scaling"] = config["rope_scaling"] and {"type": config["rope_scaling"]["rope_type"]}
    if tool == "medusa":
        heads = shapes(options.medusa_model_dir)
        assert Path(options.medusa_model_dir, "medusa_lm_head.safetensors").exists()
        assert all(
            f"{head}.{options.num_medusa_layers}.weight" in heads for head in range(options.num_medusa_heads)
        )
        converted |= {"depth": options.num_medusa_heads, "max_draft_len": options.max_medusa_token_len}
    if tool == "eagle":
        assert {"fc.bias", "embed_tokens.weight"} <= set(shapes(options.eagle_model_dir))
        assert options.max_draft_len <= 256
        converted |= {"depth": options.num_eagle_layers, "max_draft_len": options.max_draft_len}
        converted |= {"max_non_leaves_per_layer": options.max_non_leaves_per_layer}
        write_tensors(
            Path(options.output_dir, "rank0.safetensors"), ["fc.weight", "embed_positions_for_gpt_attention"]
        )
        converted["eagle_net_config"] = {"rotary_scaling": converted["rotary_scaling"]}
    return converted


def compile_engine(options):
    converted = json.loads(Path(options.checkpoint_dir, "config.json").read_bytes())
    assert options.speculative_decoding_mode != "draft_tokens_external" or options.max_draft_len > 0
    for rank in range(converted["ranks"]):
        Path(options.output_dir, f"rank{rank}.engine").write_bytes(b"engine")
    return {
        "pretrained_config": converted,
        "build_config": vars(options),
        "tensors": list(shapes(options.checkpoint_dir)),
    }


def main(tool, *arguments):
    if tool == "nvidia-smi":  # STANDIN_GPUS is each GPU's GiB
        for index, size in enumerate(os.environ["STANDIN_GPUS"].split()):
            print(f"{index}, GPU-{index}, 9.0, {int(size) * 1024}, Stand-in GPU")
        return
    with open(os.environ["STANDIN_LOG"], "a", encoding="utf-8") as log:
        print(json.dumps({"tool": tool, "arguments": arguments, "pid": os.getpid()}), file=log)
    if tool == "mpirun":  # like the real one, it stays as the parent and gives its child a group of its own
        import subprocess

        sys.exit(subprocess.call(arguments[arguments.index("-n") + 2 :], process_group=0))

    options = parser(tool).parse_args(arguments)
    faulty, _, fault = os.environ.get("STANDIN_FAULT", "").partition(":")
    fault = fault if faulty == tool else ""
    if fault == "nothing":
        return
    Path(options.output_dir).mkdir(parents=True)
    config = compile_engine(options) if tool == "trtllm-build" else convert(tool, options)
    Path(options.output_dir, "config.json").write_text(json.dumps(config), encoding="utf-8")
    if fault == "hang":
        time.sleep(120)
    if fault == "fail":
        sys.exit("[TRT] [E] out of memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
