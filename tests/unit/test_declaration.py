"""An option is declared once, in core/options.py, and every interface has it from there."""

import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import pytest

import specserve_client
from specserve import InvalidRequest, SamplingParams
from specserve.core.options import Sampling
from specserve.gateway.bodies import CompletionBody
from specserve.triton.tensors import INPUTS
from specserve.triton.wire import decode_error, encode_error
from specserve_client.errors import from_message
from specserve_client.messages import DATATYPES, LISTS, to_tensors
from support import ROOT


def test_the_generated_files_are_current():
    """After a change, run scripts/generate.py."""
    expected = runpy.run_path(ROOT / "scripts/generate.py")["files"]()
    found = {path for path in (ROOT / "model_repo").rglob("*") if path.is_file()}
    paths = {path for path in found if "__pycache__" not in path.parts} | {ROOT / name for name in expected}
    assert {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in paths} == expected


def test_the_client_knows_each_inputs_type():
    assert {name: INPUTS[name].dtype.replace("STRING", "BYTES") for name in DATATYPES} == DATATYPES
    assert {name for name, tensor in INPUTS.items() if tensor.dims == (-1,)} == LISTS
    assert {name for name, dtype in INPUTS.items() if dtype == ("UINT64", (1,))} == {
        "seed",
        "prompt_table_extra_id",
    }


@pytest.mark.parametrize("name", Sampling.model_fields)
def test_a_sampling_option_reaches_every_interface(name):
    body = CompletionBody.parse(json.dumps({"model": "m", "prompt": "a", name: 1}).encode())
    assert to_tensors(body.prompts[0], body.options())[name] == [1]
    assert name in INPUTS
    assert getattr(SamplingParams(**{name: 1}), name) == 1


NEW_OPTION = """
from specserve.core.runtime import Request
from specserve.frontend.inputs import parse_inputs
from specserve.gateway.bodies import CompletionBody
from specserve.llm import SamplingParams
from specserve.trtllm.support import capabilities
from specserve_client.messages import DATATYPES, to_tensors

body = CompletionBody.parse(b'{"model": "m", "prompt": "a", "typical_p": 0.5}')
(value,) = to_tensors(body.prompts[0], body.options())["typical_p"]
sampling = parse_inputs({"text_input": "a", "typical_p": value}, {}).sampling
print(DATATYPES["typical_p"], sampling.typical_p, SamplingParams(typical_p=0.5).typical_p)
try:
    capabilities(9, 9).check(Request(id="", prompt=[0], max_tokens=1, sampling=sampling))
except ValueError as error:
    print(error.field)
"""


def test_a_new_option_takes_one_line_and_one_command(tmp_path):
    for name in ("scripts", "src", "client"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    path = tmp_path / "src/specserve/core/options.py"
    line = "    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0\n"
    path.write_text(path.read_text("utf-8").replace("    min_p:", f"{line}    min_p:"), "utf-8")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}/src:{tmp_path}/client"}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    run("scripts/generate.py")
    assert run("-c", NEW_OPTION).split() == ["FP32", "0.5", "0.5", "typical_p"]
    assert '"typical_p", data_type: TYPE_FP32' in (tmp_path / "model_repo/ensemble/config.pbtxt").read_text(
        "utf-8"
    )


def test_sampling_params_is_a_frozen_dataclass_with_the_documented_defaults():
    params = replace(SamplingParams(top_k=3), stop="a")
    stated = {name: value for name, value in vars(params).items() if value is not None}
    assert stated == {
        **{"top_k": 3, "stop": "a", "max_tokens": 256, "min_tokens": 0, "ignore_eos": False},
        **{"return_log_probs": False, "speculation": "auto", "workload": "interactive"},
        **{"n": 1, "separate_reasoning": True},
    }
    with pytest.raises(FrozenInstanceError):
        params.top_k = 4
    with pytest.raises(TypeError, match="timeout_seconds"):
        SamplingParams(timeout_seconds=1)  # LLM has no deadlines.


@pytest.mark.parametrize(("field", "cause"), [("stop_words[0]", "is bad: very"), ("", "no field is named")])
def test_an_errors_field_crosses_every_boundary(field, cause):
    message = encode_error(InvalidRequest(field, cause))
    assert isinstance(from_message(message), specserve_client.InvalidRequest)
    for error in decode_error(message), from_message(message):
        copy = pickle.loads(pickle.dumps(error))
        assert (copy.field, copy.cause, f"invalid request: {copy}") == (field, cause, message)
