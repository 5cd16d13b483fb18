"""Makes tests/quantized_fixtures again, with each format's own packing and dequantising code.

    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1 gptqmodel==7.7.0 compressed-tensors==0.21.0 \
        device-smi logbar loguru threadpoolctl tokenicer    # beside torch and transformers
    python tests/make_quantized.py awq autogptq gptq gptq_v2 fp8_block fp8_tensor ct_int ct_float
    pip install --no-deps compressed-tensors==0.13.0    # Later versions have dropped weight_g_idx.
    python tests/make_quantized.py ct_actorder

Beside each is expected.json: a digest of every matrix as its library dequantises it, and transformers'
logits with those matrices.
"""

import copy
import hashlib
import json
import re
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent / "quantized_fixtures"
PROMPT = [3, 17, 8, 3, 17, 21, 49, 0]


def digest(matrix):
    """Adding zero makes -0.0 and 0.0 alike."""
    return hashlib.sha256((matrix + 0.0).tobytes()).hexdigest()[:16]


def bypass(*packages, **names):
    """Their __init__ files import datasets, CUDA kernels or an older transformers, in vain."""
    for name in packages:
        module = types.ModuleType(name)
        vars(module).update(names, __path__=list(find_spec(name).submodule_search_locations))
        sys.modules[name] = module


class Case:
    def __init__(self, name, family="llama", dtype=torch.float16, **config):
        shape = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
        shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
        shape |= {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": None}
        config = transformers.AutoConfig.for_model(family, **shape | config)
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        torch.manual_seed(0)
        for key, weight in self.model.named_parameters():
            weight.copy_(0.1 * torch.randn(weight.shape) + ("norm" in key))
        self.reference, self.digests = copy.deepcopy(self.model).float(), {}
        self.tensors = dict(self.model.named_parameters())
        self.folder = FOLDER / name
        self.model.config.save_pretrained(self.folder)

    def linears(self, pattern="_proj"):
        return [(name, each) for name, each in self.model.named_modules() if re.search(pattern, name)]

    def expect(self, name, matrix):
        assert matrix.dtype == torch.float32
        self.reference.get_submodule(name).weight.copy_(matrix)
        self.digests[f"{name}.weight"] = digest(matrix.numpy())

    def put(self, name, tensors):
        del self.tensors[f"{name}.weight"]
        self.tensors |= {f"{name}.{key}": tensor.clone() for key, tensor in tensors.items()}

    def save(self, settings=None, file="config.json"):
        if file == "config.json" and settings:
            settings = json.loads((self.folder / file).read_bytes()) | {"quantization_config": settings}
        if settings:
            (self.folder / file).write_text(json.dumps(settings, indent=1) + "\n", encoding="utf-8")
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, self.folder / "model.safetensors")
        logits = self.reference(torch.tensor([PROMPT])).logits[0].double().round(decimals=5)
        expected = json.dumps({"digests": self.digests, "logits": logits.tolist()})
        (self.folder / "expected.json").write_text(expected + "\n", encoding="utf-8")


def choose_groups(inputs, width, scattered):
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if width < 0 else width)
    return groups[torch.randperm(inputs)] if scattered else groups


def round_to_nearest(linear, bits, groups, symmetric):
    """Returns scales and zero points [outputs, groups], and puts the weights on that grid."""
    weight, top = linear.weight.float(), 2**bits - 1
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    linear.weight.data = scales[:, groups] * (codes - zeros[:, groups])
    return scales, zeros


def awq(name):
    bypass("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    case = Case(name, "qwen2", intermediate_size=256, num_attention_heads=4)
    for key, linear in case.linears("[^k]_proj"):
        scales, zeros = round_to_nearest(linear, 4, choose_groups(linear.in_features, 128, False), False)
        packed = WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
        case.put(key, packed.state_dict())
        case.expect(key, dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 128).T)
    settings = {"quant_method": "awq", "zero_point": True, "group_size": 128, "bits": 4, "version": "gemm"}
    case.save(settings | {"modules_to_not_convert": ["k_proj"]})


def autogptq(name):
    """As in old repositories, the settings have their own file, and each layer has a bias of zeros."""
    bypass("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    case = Case(name, intermediate_size=160)  # The last group of down_proj is short.
    for key, linear in case.linears():
        groups = choose_groups(linear.in_features, 128, False)
        packed = QuantLinear(4, 128, linear.in_features, linear.out_features, bias=True)
        packed.pack(linear, *round_to_nearest(linear, 4, groups, True), groups)
        case.put(key, packed.state_dict() | {"scales": packed.scales.half()})
        case.expect(key, packed(torch.eye(linear.in_features)).T)
    case.save({"bits": 4, "group_size": 128, "desc_act": False, "sym": True}, "quantize_config.json")


def gptq(name):
    """Each layer has other settings, and some zero points are 0, which version 1 cannot store plainly."""
    bypass("gptqmodel", "gptqmodel.models", DEBUG_ON=False)
    sys.modules["pcre"] = types.SimpleNamespace(**vars(re), Flag=re)  # It needs a compiler.
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    case = Case(name, tie_word_embeddings=False)
    dynamic = {
        r"-:.*\.k_proj": {},
        r"+:.*\.q_proj": {"bits": 8, "group_size": -1},
        r"+:.*\.v_proj": {"group_size": 16},
        r".*\.gate_proj": {"bits": 3},
        r"+:.*\.(gate|up)_proj": {"bits": 2, "desc_act": False},
        r"+:.*\.o_proj": {"bits": 8, "sym": True},
    }
    usual = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    config = QuantizeConfig(**usual, dynamic=dynamic, lm_head=True, format=name, offload_to_disk=False)
    for key, linear in case.linears("[^k]_proj|lm_head"):
        own = usual | (config.dynamic_get(key) or {})
        linear.weight[2] = linear.weight[2].abs()
        groups = choose_groups(linear.in_features, own["group_size"], own["desc_act"])
        packed = TorchLinear(**own, in_features=linear.in_features, out_features=linear.out_features)
        packed.pack_original(linear, *round_to_nearest(linear, own["bits"], groups, own["sym"]), groups)
        if name == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        case.put(key, packed.state_dict())
        if name == "gptq":
            convert_gptq_v1_to_v2_format_module(packed, own["bits"], torch.int32)
        packed.scales = packed.scales.float()
        packed.post_init()
        case.expect(key, packed.dequantize_weight().T)
    case.save({key: value for key, value in config.to_dict().items() if key != "meta"})


def fp8(name):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    by_block = name == "fp8_block"
    case = Case(name, "qwen3", torch.bfloat16, intermediate_size=256 if by_block else 32)
    config = transformers.FineGrainedFP8Config(weight_block_size=(128, 128) if by_block else None)
    quantizer = types.SimpleNamespace(quantization_config=config)
    for key, linear in case.linears("mlp.*_proj" if by_block else "_proj"):
        weight, scales = Fp8Quantize(quantizer).convert({"layer.weight": linear.weight}).values()
        stored = {"weight_scale_inv": scales} if by_block else {"weight_scale": scales.squeeze()}
        case.put(key, {"weight": weight, **stored})
        parts = {"weight": weight, "weight_scale_inv": scales}
        case.expect(key, Fp8Dequantize(quantizer).convert(parts)["weight"])
    case.save(config.to_dict())


def compressed_tensors(name):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    def group(target, format, activations=None, **weights):
        return {"targets": [target], "format": format, "weights": weights, "input_activations": activations}

    packed, uneven, floats = "pack-quantized", {"symmetric": False}, {"type": "float"}
    blocks = {"strategy": "block", "block_structure": [128, 128]}
    groups = {
        "ct_int": [
            group("Linear", packed, num_bits=4, group_size=128),
            group("re:.*q_proj", packed, num_bits=4, group_size=32, **uneven),
            group("model.layers.0.self_attn.v_proj", packed, strategy="channel", **uneven),
            group("re:.*[vo]_proj", "int-quantized", {"strategy": "tensor"}, strategy="channel"),
            group("re:.*up_proj", packed, num_bits=3, group_size=64, **uneven),
            group("re:.*gate_proj", "naive-quantized", num_bits=4, strategy="tensor", **uneven),
            group("Embedding", packed, num_bits=6, group_size=64),
        ],
        "ct_float": [
            group("Linear", "float-quantized", floats, strategy="channel", **floats),
            group("re:.*(gate|down)_proj", "float-quantized", floats, **blocks, **floats),
            group("re:.*q_proj", "naive-quantized", strategy="tensor", **floats),
            group("re:.*v_proj", "naive-quantized", group_size=32, **floats),
        ],
        "ct_actorder": [group("Linear", packed, num_bits=4, group_size=32, actorder="group", **uneven)],
    }[name]
    inner = 160 if name == "ct_float" else 128
    case = Case(name, dtype=torch.bfloat16, intermediate_size=inner, tie_word_embeddings=name != "ct_int")
    config = QuantizationConfig(
        config_groups={f"group_{number}": each for number, each in enumerate(groups)},
        ignore=["lm_head", "re:.*k_proj"],
        kv_cache_scheme=floats if name == "ct_float" else None,
    )
    apply_quantization_config(case.model, config)
    for key, module in case.model.named_modules():
        for tensor, values in module.named_parameters(recurse=False):
            if tensor.endswith(("_scale", "_zero_point")):
                values.copy_(torch.full(values.shape, float(tensor.endswith("_scale"))))
        if not hasattr(module, "weight_scale"):
            continue
        args, weight, index = module.quantization_scheme.weights, module.weight, {}
        in_groups = weight
        if hasattr(module, "weight_g_idx"):
            index["g_idx"] = module.weight_g_idx.copy_(choose_groups(weight.shape[1], args.group_size, True))
            in_groups = weight[:, index["g_idx"].argsort()]
        whole = (len(weight) if args.strategy == "tensor" else 1, args.group_size or weight.shape[1])
        block = args.block_structure or whole
        low, high = (
            sign * torch.max_pool2d(sign * in_groups[None], block, ceil_mode=True)[0] for sign in (-1, 1)
        )
        scales, zeros = calculate_qparams(low, high, args)
        scales = module.weight_scale.copy_(scales.reshape(module.weight_scale.shape))
        zeros = module.weight_zero_point.copy_(zeros.reshape(scales.shape))
        codes = quantize(weight, scales, zeros, args, dtype=args.pytorch_dtype(), **index)
        case.expect(key, dequantize(codes, scales.float(), zeros, args, **index))
    compressor = ModelCompressor.from_pretrained_model(case.model)
    compressor.compress_model(case.model)
    compressor.update_config(case.folder)
    case.tensors = dict(case.model.named_parameters())
    case.save()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    makers = {"awq": awq, "autogptq": autogptq, "gptq": gptq, "fp8": fp8, "ct": compressed_tensors}
    for each in sys.argv[1:]:
        makers[each.partition("_")[0]](each)
