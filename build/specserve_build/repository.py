"""The GPU model repository: specserve's front models, and a `tensorrtllm` model for each engine."""

import json
from collections.abc import Mapping, Sequence

from specserve.core.methods import HEADS
from specserve.triton.repository import front_files
from specserve.trtllm import scope
from specserve.trtllm.manifest import REPOSITORY, TARGET, triton_model
from specserve_build.memory import Placement
from specserve_build.recipes import Recipe
from specserve_build.tree import as_parameter
from specserve_build.vocabulary import Vocabulary

# The part of the backend's tensors that the BLS uses, declared as in NVIDIA's template.
_SCALAR, _RAGGED = "dims: [1], reshape: { shape: [] }", "allow_ragged_batch: true"
_INPUTS = [
    ("INT32", f"dims: [-1], {_RAGGED}", "input_ids draft_input_ids"),
    ("INT32", _SCALAR, "input_lengths request_output_len runtime_top_k"),
    ("FP32", f"dims: [-1, -1], {_RAGGED}", "draft_logits"),
    ("FP32", f"dims: [-1], {_RAGGED}", "embedding_bias"),
    ("INT32", f"dims: [2, -1], {_RAGGED}", "stop_words_list bad_words_list"),
    ("FP32", _SCALAR, "temperature runtime_top_p repetition_penalty presence_penalty frequency_penalty"),
    ("UINT64", _SCALAR, "seed"),
    ("BOOL", _SCALAR, "streaming stop exclude_input_in_output return_log_probs"),
    ("STRING", f"dims: [1], {_RAGGED}", "guided_decoding_guide_type guided_decoding_guide"),
]
_REQUIRED = ("input_lengths", "request_output_len")
_VOCABULARY = f"{triton_model(TARGET)}/1/tokenizer_info.json"
_OUTPUTS = """output [
  { name: "output_ids", data_type: TYPE_INT32, dims: [-1, -1] },
  { name: "sequence_length", data_type: TYPE_INT32, dims: [-1] },
  { name: "cum_log_probs", data_type: TYPE_FP32, dims: [-1] },
  { name: "output_log_probs", data_type: TYPE_FP32, dims: [-1, -1] },
  { name: "context_logits", data_type: TYPE_FP32, dims: [-1, -1] },
  { name: "generation_logits", data_type: TYPE_FP32, dims: [-1, -1, -1] }
]
"""  # The backend reads the type of logits, draft_logits included, from the last two.


def files(
    recipes: Sequence[Recipe], placements: Mapping[str, Placement], vocabulary: Vocabulary | None
) -> dict[str, str]:
    texts = front_files()
    if vocabulary:
        texts[_VOCABULARY] = json.dumps(vocabulary._asdict())
    for recipe in recipes:
        name = triton_model(recipe.name)
        texts[f"{name}/config.pbtxt"] = _engine_model(recipe, placements[recipe.name], bool(vocabulary))
        texts[f"{name}/1/README.md"] = "Triton needs a version folder. The engine is at `gpt_model_path`.\n"
    return texts


def _engine_model(recipe: Recipe, placement: Placement, has_vocabulary: bool) -> str:
    has_heads = recipe.name in HEADS
    parameters: dict[str, object] = {
        "gpt_model_type": "inflight_fused_batching",
        "gpt_model_path": recipe.folder,
        "gpu_device_ids": ",".join(map(str, placement.gpus)),
        "max_tokens_in_paged_kv_cache": placement.cache_tokens,
        "kv_cache_free_gpu_mem_fraction": 0.9,  # The smaller of the two sizes applies.
        "batch_scheduler_policy": "guaranteed_no_evict",
        # A round sends the whole text again, so it is cheap only with reuse.
        "enable_kv_cache_reuse": str(not has_heads).lower(),
        "enable_chunked_context": str(not has_heads).lower(),
        "exclude_input_in_output": "true",
        "normalize_log_probs": "false",
        # The backend does not load without these keys.
        "tokenizer_dir": "",
        "guided_decoding_backend": "",
        "xgrammar_tokenizer_info_path": "",
    }
    if has_vocabulary and recipe.name == TARGET:
        parameters["guided_decoding_backend"] = "xgrammar"
        parameters["xgrammar_tokenizer_info_path"] = recipe.root / REPOSITORY / _VOCABULARY
    if has_heads:
        parameters |= {
            "decoding_mode": recipe.name,
            f"{recipe.name}_choices": as_parameter(list(recipe.tree)),
        }
    inputs = ",\n".join(
        f'  {{ name: "{name}", data_type: TYPE_{dtype}, {shape}'
        + (" }" if name in _REQUIRED else ", optional: true }")
        for dtype, shape, names in _INPUTS
        for name in names.split()
    )
    quoted = {key: json.dumps(str(value), ensure_ascii=False) for key, value in parameters.items()}
    settings = "".join(
        f'parameters {{ key: "{key}", value: {{ string_value: {value} }} }}\n'
        for key, value in quoted.items()
    )
    return (
        "# Written by `specserve build`. Internal: clients call spec_decode or ensemble.\n"
        f'name: "{triton_model(recipe.name)}"\nbackend: "tensorrtllm"\n'
        f"max_batch_size: {recipe.max_batch_size}\n"
        "model_transaction_policy { decoupled: true }\n"
        "instance_group [{ count: 1, kind: KIND_CPU }]\n"
        f"input [\n{inputs}\n]\n{scope.DECLARATION}{_OUTPUTS}{settings}"
    )
