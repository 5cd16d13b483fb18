"""Medusa-2: the backbone learns with the heads, through LoRA, while a KL term holds it near the original."""

import hashlib
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from specserve.backends.torch.parameters import ModuleParameters
from specserve.core.errors import ConfigError, one_line
from specserve.models.decoder import EMBEDDING, LM_HEAD
from specserve.training.files import FORMAT_VERSION, write_json
from specserve.training.student import Batch, Student
from specserve.training.target import Target

_HEADS_ALONE = 0.3  # The backbone is frozen for this share of the run, as untrained heads would harm it.
_HEADS_WEIGHT = 0.2  # The heads' loss has this weight beside the KL term.
_LORA_RATE = 0.025  # The adapters learn at this share of the heads' rate.
_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_COPIED = ("tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "*.jinja", "generation_config.json")


def _with_lora(target: Target, dtype: torch.dtype) -> Any:
    """A frozen copy in transformers' modules, which peft can adapt, merge and save. It is on the CPU."""
    transformers.logging.disable_progress_bar()
    weights = target.network.weights()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            target.checkpoint.folder,
            trust_remote_code=False,
            dtype=dtype,
            tie_word_embeddings=weights[EMBEDDING]
            == weights[LM_HEAD],  # Version 4 ties even two that differ.
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ConfigError(f"cannot load model {target.name!r}: {one_line(error):.200}") from None
    model.eval().requires_grad_(False)
    return peft.get_peft_model(model, peft.LoraConfig(r=32, lora_alpha=16, target_modules=_PROJECTIONS))


class JointStudent(Student):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kept, self._room = {}, 0  # No state is kept, since the target changes.
        target = self.target
        target.unload()
        self._tuned = _with_lora(target, target.dtype).to(target.device)
        target.bind(ModuleParameters(self._tuned.get_base_model(), target.device, target.dtype))

    def optimisers(self, rate: float) -> list[torch.optim.Optimizer]:
        adapters = [weight for weight in self._tuned.parameters() if weight.requires_grad]
        return [*super().optimisers(rate), torch.optim.Adam(adapters, rate * _LORA_RATE)]

    def loss(self, batch: Batch, progress: float) -> Tensor:
        with torch.no_grad(), self._tuned.disable_adapter():
            original, _ = self.target.states(batch.tokens)
        if progress < _HEADS_ALONE:
            return _HEADS_WEIGHT * self._heads_loss(batch, original, original)
        tuned, _ = self.target.states(batch.tokens)
        # One column back, to take in the state that chooses an answer's first token.
        chosen = (states[batch.rows, batch.columns - 1] for states in (tuned, original))
        ours, theirs = ((states @ self.target.output_layer.T).float().log_softmax(-1) for states in chosen)
        drift = functional.kl_div(ours, theirs, reduction="sum", log_target=True)
        return drift + _HEADS_WEIGHT * self._heads_loss(batch, original, tuned)

    def write_model(self, folder: Path) -> None:
        """The original's stored weights with the adapters merged in, in the original's dtype."""
        source = self.target.checkpoint
        merged = _with_lora(self.target, getattr(torch, self.target.spec.dtype))
        peft.set_peft_model_state_dict(merged, peft.get_peft_model_state_dict(self._tuned))
        merged.merge_and_unload().save_pretrained(folder)
        for pattern in _COPIED:
            for path in source.folder.glob(pattern):
                shutil.copyfile(path, folder / path.name)
        is_folder = Path(source.name).expanduser().is_dir()
        changed = merged.get_base_model().model.layers[0].self_attn.q_proj.weight.detach().float().numpy()
        mark = {
            "format_version": FORMAT_VERSION,
            "tuned_from": str(source.folder.resolve()) if is_folder else source.name,
            "tuning": hashlib.sha256(changed.tobytes()).hexdigest()[:16],  # see `head.fingerprint`
        }
        write_json(folder / "config.json", source.read_json("config.json") | {"specserve": mark})
