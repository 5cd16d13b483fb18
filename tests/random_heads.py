"""Random heads in each layout, and their authors' forward passes in plain PyTorch, with no cache."""

import hashlib
import json
from functools import lru_cache

import torch
from safetensors.torch import save_file
from torch.nn import functional

from specserve.models.drafts.eagle import open_eagle
from specserve.models.drafts.medusa import open_medusa
from support import VOCAB, network_of, reference

METHODS = ["medusa", "eagle", "eagle3"]
TRIMMED = [token for token in range(VOCAB) if token % 5 != 1]
BIASES = {
    "qkv_bias": ("q_proj", "k_proj", "v_proj"),
    "attention_bias": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp_bias": ("gate_proj", "up_proj", "down_proj"),
}


@lru_cache(maxsize=4)
def _read(target, ids):
    return target.model(torch.tensor([ids]), output_hidden_states=True)


class RandomHeads:
    """`stored` is as `specserve train` writes them; otherwise they are as their authors publish them."""

    def __init__(self, folder, method, target, stored=False, blocks=1, own_output=True, width=None, **config):
        self.folder, self.method, self.blocks = folder, method, blocks
        self.target = reference(str(target))
        theirs = self.target.config
        wide, vocab = theirs.hidden_size, theirs.vocab_size
        hidden = width or wide
        self.ids = torch.tensor(TRIMMED if stored or method == "eagle3" else range(vocab))
        own_output = own_output and not stored
        count = theirs.num_hidden_layers
        self.aux_layers = config.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3))
        if method == "medusa":
            self.config = {"medusa_num_heads": 2, "medusa_num_layers": blocks}  # miscounted, as published
            shapes = {f"{head}.{blocks}.weight": (vocab, hidden) for head in range(5) if own_output}
            for name in (f"{head}.{block}.linear" for head in range(5) for block in range(blocks)):
                shapes |= {f"{name}.weight": (hidden, hidden), f"{name}.bias": (hidden,)}
        else:
            self.config = {
                "architectures": ["LlamaForCausalLM"],
                "vocab_size": vocab,
                "hidden_size": hidden,
                "intermediate_size": 45,
                "num_hidden_layers": 1,
                "num_attention_heads": 3,
                "num_key_value_heads": 1,
                "max_position_embeddings": 32,  # the authors' code goes on past it
                "rms_norm_eps": 1e-5,
                "rope_theta": 5000.0,
                **({"draft_vocab_size": len(self.ids)} if method == "eagle3" else {}),
                **({"target_hidden_size": wide} if width else {}),
                **config,
            }
            shapes = self._eagle_shapes(hidden, wide, own_output)
            for key, parts in BIASES.items():
                for name in [name for name in shapes if config.get(key) and name.split(".")[-2] in parts]:
                    shapes[name.replace(".weight", ".bias")] = shapes[name][:1]
            if (method == "eagle" and not stored) or width:
                shapes["embed_tokens.weight"] = (vocab, hidden)
        random = torch.Generator().manual_seed(2)
        self.tensors = {
            name: (0.1 * torch.randn(shape, generator=random) + ("norm" in name)).to(
                torch.bfloat16 if stored else torch.float16
            )
            for name, shape in shapes.items()
        }
        if len(self.ids) < vocab:
            self.tensors["d2t"] = self.ids - torch.arange(len(self.ids))
        if stored:
            norm = self.target.model.norm.weight.detach().numpy().tobytes()
            origin = {"target": str(target), "target_fingerprint": hashlib.sha256(norm).hexdigest()[:16]}
            self.config["specserve"] = {"format_version": 1, "method": method, **origin}
        elif method == "eagle3":
            self.tensors["t2d"] = torch.isin(torch.arange(vocab), self.ids)
        self.save()

    def save(self):
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")
        if "specserve" in self.config:
            save_file(self.tensors, self.folder / "model.safetensors")
        else:
            file = "medusa_lm_head.pt" if self.method == "medusa" else "pytorch_model.bin"
            torch.save(self.tensors, self.folder / file)

    def open(self, target, method=None):
        method, folder, network = method or self.method, str(self.folder), network_of(target)
        return (
            open_medusa(folder, network, 1, None)
            if method == "medusa"
            else open_eagle(method, folder, network)
        )

    def entry(self, **settings):
        return {"method": self.method, "model": str(self.folder), **settings}

    @torch.no_grad()
    def logits(self, text, guesses=()):
        """Over `ids`, for the token after `text` and `guesses`."""
        output = _read(self.target, tuple(text[:-1]))
        last = output.last_hidden_state[0]
        if self.method == "medusa":
            hidden, head = last[-1], len(guesses)
            for block in range(self.blocks):
                hidden = hidden + functional.silu(self._linear(f"{head}.{block}.linear", hidden))
            return self._output(f"{head}.{self.blocks}", hidden)
        features = last
        if self.method == "eagle3":
            tapped = [output.hidden_states[layer][0] for layer in self.aux_layers]
            features = self._linear("fc", torch.cat(tapped, dim=-1))
        hidden = self._eagle(text[1:], features)
        for length in range(1, len(guesses) + 1):
            features = torch.cat([features, hidden[None]])
            hidden = self._eagle([*text[1:], *guesses[:length]], features)
        return self._output("lm_head", self._norm("norm", hidden) if self.method == "eagle3" else hidden)

    def _eagle(self, tokens, features):
        table = self.tensors.get("embed_tokens.weight", self.target.model.embed_tokens.weight)
        embedded = table.float()[list(tokens)]
        if self.method == "eagle":
            layer = "layers.0"
            residual = read = self._linear("fc", torch.cat([embedded, features], dim=-1))
        else:
            layer, residual = "midlayer", features
            normed = (
                self._norm("midlayer.input_layernorm", embedded),
                self._norm("midlayer.hidden_norm", features),
            )
            read = torch.cat(normed, dim=-1)
        size = residual.shape[1] // 3
        query, key, value = (
            self._linear(f"{layer}.self_attn.{name}_proj", read).view(len(read), -1, size).transpose(0, 1)
            for name in "qkv"
        )
        angles = torch.arange(len(read))[:, None] * 5000.0 ** -(torch.arange(0, size, 2) / size)
        turn = torch.polar(torch.ones_like(angles), angles)
        query, key = (torch.complex(*part.chunk(2, dim=-1)) * turn for part in (query, key))
        weights = ((query[:, -1:] @ key.conj().mT).real / size**0.5).softmax(-1)  # the last row sees all
        hidden = residual[-1] + self._linear(f"{layer}.self_attn.o_proj", (weights @ value).flatten())
        normed = self._norm(f"{layer}.post_attention_layernorm", hidden)
        gate, up = (self._linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        return hidden + self._linear(f"{layer}.mlp.down_proj", functional.silu(gate) * up)

    def _linear(self, name, inputs):
        bias = self.tensors.get(f"{name}.bias", torch.zeros(1))
        return inputs @ self.tensors[f"{name}.weight"].float().T + bias.float()

    def _norm(self, name, inputs):
        return (
            inputs * (inputs.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.tensors[f"{name}.weight"]
        )

    def _output(self, name, hidden):
        own = f"{name}.weight" in self.tensors
        return (self._linear(name, hidden) if own else self.target.lm_head(hidden)[self.ids]).numpy()

    def _eagle_shapes(self, hidden, wide, own_output):
        is_third = self.method == "eagle3"
        read = 2 * hidden if is_third else hidden
        head_dim = hidden // self.config["num_attention_heads"]
        layer = {
            "self_attn.q_proj": (hidden, read),
            "self_attn.k_proj": (head_dim, read),
            "self_attn.v_proj": (head_dim, read),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (45, hidden),
            "mlp.up_proj": (45, hidden),
            "mlp.down_proj": (hidden, 45),
            "post_attention_layernorm": (hidden,),
        }
        if not is_third:
            shapes = {f"layers.0.{name}.weight": shape for name, shape in layer.items()}
            bias = {"fc.bias": (hidden,)} if self.config.get("bias", True) else {}
            return shapes | bias | {"fc.weight": (hidden, 2 * hidden)}
        layer |= {"hidden_norm": (hidden,), "input_layernorm": (hidden,)}
        shapes = {f"midlayer.{name}.weight": shape for name, shape in layer.items()}
        output = {"lm_head.weight": (len(self.ids), hidden)} if own_output else {}
        return (
            shapes | output | {"fc.weight": (hidden, len(self.aux_layers) * wide), "norm.weight": (hidden,)}
        )
