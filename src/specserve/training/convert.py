"""Starts an EAGLE-3 head from a trained EAGLE head, which saves most of its training.

EAGLE's layer reads x = fc([embedding, feature]) and adds to it. EAGLE-3's adds to the feature alone, and sees
the embedding only through attention. So the new head gets more attention heads, which each attend to their
own position, and together add what the feature lacks of x. The old heads and the MLP are kept. What the norms
and the earlier layers' states change is fitted by least squares, and training mends the rest.
"""

import torch
from torch import Tensor
from torch.nn import functional

from specserve.core.errors import ConfigError
from specserve.models.drafts.head import DraftHead
from specserve.training.heads import Eagle3
from specserve.training.target import Target

_SELF_SCORE = 24  # A position gives itself this score, and others a few times less.
_RIDGE = 1e-3


def check_convertible(eagle: DraftHead) -> None:
    ours, theirs = (
        vars(spec.layers[0].attention) | vars(spec.layers[0].mlp) for spec in (eagle.target.spec, eagle.spec)
    )
    if theirs["qkv_bias"] or theirs["output_bias"] or theirs["bias"]:
        raise ConfigError(f"--from-eagle: {eagle.name!r} has biases in its layer, which EAGLE-3 lacks")
    same = ("num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope")
    if differing := [name for name in same if ours[name] != theirs[name]]:
        raise ConfigError(f"--from-eagle: {eagle.name!r} has another {differing[0]} than the model's layers")


@torch.no_grad()
def from_eagle(
    eagle: DraftHead, target: Target, depth: int, tokens: Tensor, last: Tensor, aux: Tensor
) -> Eagle3:
    """For some positions, `last` and `aux` are the target's states, and `tokens` are the next tokens."""
    hidden, own = target.spec.hidden_size, target.spec.layers[0].attention
    old = {name: target.put(weight.dequantize().astype("float32")) for name, weight in eagle.stored.items()}
    last, aux, embedded = last.float(), aux.float(), target.embedding[tokens].float()
    scale, extra = float(last.square().mean().sqrt()), -(-hidden // own.head_dim)
    usual = aux[aux.norm(dim=1) < 3 * aux.norm(dim=1).median()]  # A first token's states are huge.
    heads = Eagle3(target, depth, usual, scale, own.num_heads + extra).to(target.device)

    fc = _fit(aux, last, usual)
    state = aux @ fc.T
    read = torch.cat([functional.rms_norm(part, [hidden]) for part in (embedded, state)], dim=1)
    joined = functional.linear(torch.cat([embedded, last], dim=1), old["fc.weight"], old.get("fc.bias"))
    to_joined, width = _fit(read, joined, read), extra * own.head_dim

    # Whitened, so that no two positions look alike, and scaled for the score that a key gives itself.
    spread, axes = torch.linalg.eigh(read.T @ read / len(read))
    keys = torch.randn(width, len(axes), device=target.device) @ (axes / (spread + 100 * _RIDGE).sqrt()).T
    keys *= (_SELF_SCORE / own.head_dim**0.5 / (read @ keys.T).square().mean()) ** 0.5
    values = functional.pad(_fit(read, joined - state, read) / scale, (0, 0, 0, width - hidden))

    def kept(name: str) -> Tensor:
        weight = (old[f"layers.0.self_attn.{name}_proj.weight"] @ to_joined).view(-1, own.head_dim, len(axes))
        return weight.repeat_interleave(own.num_heads // len(weight), dim=0).flatten(0, 1)

    passed_on = scale * torch.eye(hidden, width, device=target.device)
    attention = {
        "q": torch.cat([kept("q"), keys]),
        "k": torch.cat([kept("k"), keys]),
        "v": torch.cat([kept("v"), values]),
        "o": torch.cat([old["layers.0.self_attn.o_proj.weight"], passed_on], dim=1),
    }
    heads.load(
        {
            "fc.weight": fc,
            "norm.weight": torch.full((hidden,), scale),
            **{f"midlayer.self_attn.{name}_proj.weight": weight for name, weight in attention.items()},
            **{
                name.replace("layers.0", "midlayer"): weight
                for name, weight in old.items()
                if ".mlp." in name or "post_attention" in name
            },
        }
    )
    return heads


def _fit(inputs: Tensor, outputs: Tensor, usual: Tensor) -> Tensor:
    """The weight of the best linear map. Rows like `usual` set how strongly it is held to zero."""
    inputs, outputs = inputs.double(), outputs.double()
    ridge = torch.diag(_RIDGE * len(inputs) * usual.double().square().mean(dim=0))
    weight: Tensor = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ outputs)
    return weight.T.float()
