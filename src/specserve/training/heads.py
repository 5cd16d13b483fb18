"""Draft heads' trainable parameters, under their published names. They run the graphs that are served."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specserve.backends.torch.ops import Net
from specserve.backends.torch.parameters import ModuleParameters
from specserve.models.drafts import eagle, medusa
from specserve.models.drafts.head import EMBEDDING
from specserve.models.families.llama import Llama
from specserve.models.graph import Graph, MatMul, Recurrent, Select, SelfAttention, Stack, TargetState
from specserve.training.target import Target, causal, rectangular

_LLAMA_KEYS = (
    "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads hidden_act "
    "max_position_embeddings rms_norm_eps rope_theta rope_scaling rope_parameters bos_token_id eos_token_id "
    "original_max_position_embeddings"
)


class _Linear(nn.Linear):
    """Its weight is a parameter times a fixed gain for each input, and is stored as that product.

    A target's states differ in scale by orders of magnitude, and these layers have no norm before them. The
    gains let one learning rate suit every layer and model.
    """

    gain: Tensor

    def __init__(self, inputs: int, outputs: int, gain: Tensor | float = 1, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)
        self.register_buffer("gain", torch.ones(inputs) * gain)
        if bias:
            nn.init.zeros_(self.bias)

    def zeroed(self) -> "_Linear":
        nn.init.zeros_(self.weight)
        return self

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight * self.gain, self.bias)


class TrainableHead(nn.Module):
    def __init__(self, target: Target, depth: int) -> None:
        super().__init__()
        self.target, self.depth = target, depth

    def forward(self, features: Tensor, tokens: Tensor, start: int) -> list[Tensor]:
        """For each depth, what goes into the output layer: [batch, length - start, hidden].

        The draft made from the features at t has token t + 1 as its root, and at depth d (from 1) it guesses
        token t + 1 + d, given that its earlier guesses were right. Drafts are made from `start` on.
        """
        raise NotImplementedError

    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    def _net(self) -> Net:
        target = self.target
        parameters = ModuleParameters(self, target.device, target.dtype, **{EMBEDDING: target.embedding})
        return Net(parameters, target.spec.max_positions)

    def tensors(self) -> dict[str, Tensor]:
        stored = {name: tensor.detach() for name, tensor in self.named_parameters()}
        for name, module in self.named_modules():
            if isinstance(module, _Linear):
                stored[f"{name}.weight"] = stored[f"{name}.weight"] * module.gain
        return stored

    @torch.no_grad()
    def load(self, stored: dict[str, Tensor]) -> None:
        """Takes some of what `tensors` gives."""
        for name, tensor in stored.items():
            module = self.get_submodule(name.rpartition(".")[0])
            gain = module.gain if isinstance(module, _Linear) and name.endswith(".weight") else 1
            self.get_parameter(name).copy_(tensor / gain)


class Medusa(TrainableHead):
    def __init__(self, target: Target, depth: int, sample: Tensor, layers: int) -> None:
        super().__init__(target, depth)
        hidden, self._layers, gain = target.spec.hidden_size, layers, _rms(sample) / _spread(sample)
        self._graph = medusa.medusa(target.spec, depth, layers, False, 0)
        for head in range(depth):
            linears = (_Linear(hidden, hidden, gain, bias=True).zeroed() for _ in range(layers))
            blocks = [nn.ModuleDict({"linear": linear}) for linear in linears]
            self.add_module(str(head), nn.ModuleList(blocks))

    def forward(self, features: Tensor, tokens: Tensor, start: int) -> list[Tensor]:
        (stack,), (select,) = self._graph.find(Stack), self._graph.find(Select)
        return self._net().run(stack.parts, {select: features[:, start:]})

    def config(self) -> dict[str, Any]:
        return {
            "base_model_name_or_path": self.target.name,
            "medusa_num_heads": self.depth,
            "medusa_num_layers": self._layers,
        }


class _Layer(nn.Module):
    """A Llama layer's parameters. `scale` is the size of its residual stream.

    With `num_heads` it has so many attention heads, each with a key of its own, and otherwise the target's.
    """

    def __init__(
        self, target: Target, inputs: int, scale: float, input_scale: float, num_heads: int | None = None
    ) -> None:
        super().__init__()
        hidden, own = target.spec.hidden_size, target.spec.layers[0].attention
        wide = target.spec.layers[0].mlp.intermediate_size
        queries, keys = ((num_heads or count) * own.head_dim for count in (own.num_heads, own.num_kv_heads))
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.self_attn = nn.ModuleDict({n: _Linear(inputs, sizes[n], 1 / input_scale) for n in sizes})
        self.self_attn["o_proj"] = _Linear(queries, hidden, scale).zeroed()
        self.mlp = nn.ModuleDict({name: _Linear(hidden, wide) for name in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = _Linear(wide, hidden, scale).zeroed()
        self.post_attention_layernorm = _Norm(target)


def _attend_along_drafts(
    cache: list[tuple[Tensor, Tensor]], start: int, _: int, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """A draft sees the committed text up to its root, which is the first depth's keys, and its own steps."""
    cache.append((key, value))
    if len(cache) == 1:
        return causal(0, query, key, value)
    drafts, length = query.shape[2], cache[0][0].shape[2]
    own = torch.eye(drafts, dtype=torch.bool, device=query.device)
    committed = torch.ones(drafts, length, dtype=torch.bool, device=query.device).tril(start)
    mask = torch.cat([committed, *[own] * (len(cache) - 1)], dim=1)
    # The kernel that takes a mask does not share keys among heads, so those heads pose as more queries.
    keys, values = (torch.cat(parts, dim=2) for parts in zip(*cache, strict=True))
    grouped = query.reshape(*keys.shape[:2], -1, keys.shape[3])
    mask = mask.repeat(grouped.shape[2] // drafts, 1)
    return functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)


class _Norm(nn.Module):
    def __init__(self, target: Target, size: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((target.spec.hidden_size,), float(size)))


class _Recurrent(TrainableHead):
    """Trained as it drafts: each depth reads the head's own output of the depth before."""

    def forward(self, features: Tensor, tokens: Tensor, start: int) -> list[Tensor]:
        graph, net = self._compiled
        (recurrent,), (attention,) = graph.find(Recurrent), graph.find(SelfAttention)
        (residual,) = (op.residual for op in graph.find(MatMul) if op.x is attention)
        assert graph.carry
        assert residual
        length, tokens = tokens.shape[1], functional.pad(tokens, (0, self.depth))
        positions = torch.arange(length + self.depth, device=tokens.device)
        positions = positions.clamp(max=self.target.spec.max_positions - 1)  # Later ones have no label.
        states = sorted(graph.find(TargetState), key=lambda op: op.layer)
        (state,) = net.run([recurrent.first], dict(zip(states, features.chunk(len(states), -1), strict=True)))
        attend, outputs = partial(_attend_along_drafts, [], start), []
        for step in range(self.depth):
            # The first depth reads all positions, for their keys. All else begins at `start`.
            first, skip = (start + step, 0) if step else (0, start)
            stop = length + step
            rows = rectangular(tokens[:, first + 1 : stop + 1], positions[first:stop], attend)
            attended, stream = net.run([attention, residual], {recurrent: state}, rows)
            known = {attention: attended[:, skip:], residual: stream[:, skip:]}
            state, output = net.run([graph.carry, graph.find(Select)[0].x], known)
            outputs.append(output)
        return outputs

    def config(self) -> dict[str, Any]:
        theirs = self.target.checkpoint.read_json("config.json")
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            **{key: theirs[key] for key in _LLAMA_KEYS.split() if key in theirs},
            "num_hidden_layers": 1,
            "head_dim": self.target.spec.layers[0].attention.head_dim,  # Its family may have a default.
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }

    @cached_property
    def _compiled(self) -> tuple[Graph, Net]:
        method, define = ("eagle3", eagle.eagle3) if isinstance(self, Eagle3) else ("eagle", eagle.eagle)
        states = eagle.target_states(method, self.target.spec)
        return define(Llama(self.config()).spec(), states, 0), self._net()


class Eagle(_Recurrent):
    def __init__(self, target: Target, depth: int, sample: Tensor) -> None:
        super().__init__(target, depth)
        hidden, scale = target.spec.hidden_size, _rms(sample)
        embedding = target.embedding[: target.vocab_size]
        gain = scale / torch.cat([_spread(embedding), _spread(sample)])
        self.fc = _Linear(2 * hidden, hidden, gain, bias=True)
        self.layers = nn.ModuleList([_Layer(target, hidden, scale, scale)])

    def config(self) -> dict[str, Any]:
        return super().config() | {"bias": True}


class Eagle3(_Recurrent):
    def __init__(
        self, target: Target, depth: int, sample: Tensor, scale: float = 1, num_heads: int | None = None
    ) -> None:
        super().__init__(target, depth)
        hidden = target.spec.hidden_size
        self.fc = _Linear(3 * hidden, hidden, scale / _spread(sample))
        self.midlayer, self._num_heads = _Layer(target, 2 * hidden, scale, 1, num_heads), num_heads
        self.midlayer.input_layernorm, self.midlayer.hidden_norm = _Norm(target), _Norm(target)
        # The norm starts large enough for confident logits, since the output layer does not learn.
        rows = target.output_layer.float()
        self.norm = _Norm(target, 3 / (_rms(rows - rows.mean(dim=0)) * hidden**0.5))

    def config(self) -> dict[str, Any]:
        own = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], self._num_heads)
        return super().config() | (own if self._num_heads else {})


def make_head(method: str, target: Target, depth: int, layers: int, sample: Tensor) -> TrainableHead:
    """`sample` is [tokens, width]: features like those that the heads will read."""
    if method == "medusa":
        return Medusa(target, depth, sample, layers).to(target.device)
    return (Eagle if method == "eagle" else Eagle3)(target, depth, sample).to(target.device)


def _rms(values: Tensor) -> float:
    return float(values.float().square().mean().sqrt())


def _spread(rows: Tensor) -> Tensor:
    """Each column's size, but no less than the usual one: a quiet column is not worth amplifying."""
    sizes = rows.float().square().mean(dim=0).sqrt().cpu()
    return sizes.clamp(min=max(float(sizes.quantile(0.1)), 1e-6))
