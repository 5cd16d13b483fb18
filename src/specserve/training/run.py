"""A whole run: answers, training, measuring, and the folder that it leaves."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from safetensors.torch import load_file, save

from specserve.core.errors import ConfigError
from specserve.core.files import read_text, write_whole
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.eagle import open_eagle
from specserve.models.drafts.eagle_config import aux_layers
from specserve.models.drafts.head import DraftHead
from specserve.models.gguf.find import refuse_gguf
from specserve.models.quantized import refuse_quantized
from specserve.models.tuning import tuned_from
from specserve.training.acceptance import measure
from specserve.training.convert import check_convertible
from specserve.training.data import DATA_SETTINGS, Data, Example, Writer, collect, num_held_out
from specserve.training.files import FORMAT_VERSION, LOCK, check_settings, exclusive, write_json
from specserve.training.loop import Schedule, Spent, fit
from specserve.training.prompts import Encoder, FilePrompts, Source, WrittenPrompts
from specserve.training.quality import check_comparable, compare
from specserve.training.student import Student
from specserve.training.target import Target, open_device

Show = Callable[[str, float, str], None]  # the stage, the share of it that is done, and a remark
REPORT, QUALITY, JOINT_HEADS = "report.json", "quality.json", "medusa"
_CHECKPOINT, _SETTINGS = "checkpoint.pt", "run.json"


@dataclass(frozen=True)
class Prompting:
    """docs/training.md explains these and `Options`, as the flags of the same names."""

    model: str
    prompts: Path | None
    raw: bool
    chat_template: Path | None
    max_tokens: int
    max_model_len: int | None
    device: str

    def open(self, name: str, compares: bool = False) -> tuple[Writer, Encoder]:
        template = read_text(self.chat_template) if self.chat_template else None
        target = Target(name, open_device(self.device), template, compares)
        encoder = Encoder(target, self.raw, self.max_model_len)
        return Writer(target, encoder.window, self.max_tokens), encoder


@dataclass(frozen=True)
class Options(Prompting):
    method: str
    out: Path
    data: Path | None
    minutes: float
    data_minutes: float | None
    num_prompts: int | None
    steps: int | None
    depth: int
    draft_vocab_size: int
    learning_rate: float
    batch_tokens: int | None
    seed: int
    layers: int = 1
    joint: bool = False
    from_eagle: str | None = None

    @property
    def answering_seconds(self) -> float:
        return 60 * (self.data_minutes or self.minutes / 3)


def train(options: Options, show: Show) -> dict[str, Any]:
    """Returns the report, with the quality report under "quality" if the backbone was tuned."""
    out = options.out
    if options.joint and not find_spec("peft"):
        raise ConfigError("--joint needs peft: pip install 'specserve[train]'")
    if options.joint:
        refuse_gguf(options.model, "--joint")
    before = _finished_run(options)
    if options.data and out.resolve().is_relative_to(options.data.resolve()):
        raise ConfigError("--data and --out must be different folders, and --out not inside --data")
    writer, encoder = options.open(options.model)
    target = writer.target
    if options.joint:
        refuse_quantized(target.checkpoint, "--joint tunes only floats; use the 16-bit original")
        if target.checkpoint.has_adapter:
            raise ConfigError("--joint tunes a whole model, so merge the adapter first")
    aux_layers(options.method, len(target.spec.layers))  # This refuses a model with too few layers.
    eagle = open_eagle("eagle", options.from_eagle, target.network) if options.from_eagle else None
    if eagle:
        check_convertible(eagle)
    count, path, seed = num_held_out(target), options.prompts, options.seed
    source = FilePrompts(encoder, path, count) if path else WrittenPrompts(target, encoder, seed, count)

    def refuse() -> NoReturn:
        raise ConfigError(f"another run is writing {out}")

    with exclusive(out, on_wait=refuse):
        target.load()
        batch_tokens = options.batch_tokens or (16384 if target.on_gpu else 2048)
        data = _begin(options, writer, source, show, bool(before))
        if not any(len(example.answer) > 1 for example in data.examples):
            raise ConfigError(f"model {target.name!r} gave no answer of two tokens or more to learn from")

        torch.manual_seed(options.seed)
        student = _student(options, target, data, eagle)
        if before and not options.joint:
            _load_heads(student, out)
        # Shared answers take nothing from the budget, and a round that ran late does not take all of it.
        seconds = 60 * options.minutes - (0 if options.data else min(data.seconds, options.answering_seconds))
        schedule = Schedule(seconds, options.steps, options.learning_rate, batch_tokens, options.seed)
        spent = fit(student, data, schedule, before or Spent(), out / _CHECKPOINT, partial(show, "Training"))

        show("Measuring", 0, f"{len(data.held_out)} held-out prompts")
        held_out, quality = data.held_out, None
        if options.joint:
            held_out, quality = _finish_joint(options, student, data)
        _write_heads(student, out / JOINT_HEADS if options.joint else out)
        report = {
            "format_version": FORMAT_VERSION,
            "method": options.method,
            "target": student.target.name,
            "device": torch.cuda.get_device_name() if target.on_gpu else "cpu",
            "draft_vocab_size": len(student.vocabulary),
            "data": {
                "prompts": "file" if options.prompts else "model-written",
                "answers": len(data.examples),
                "prompt_tokens": sum(example.prompt_length for example in data.examples),
                "answer_tokens": sum(len(example.answer) for example in data.examples),
                "seconds": round(data.seconds),
            },
            "training": asdict(spent) | {"seconds": round(spent.seconds)},
            "held_out": measure(student.ranks(held_out, batch_tokens), options.depth),
        }
        write_json(out / REPORT, report)  # This goes last, since it marks the run as finished.
        # A joint run can go on only from its checkpoint, since the result has its adapters merged.
        for name in [LOCK] if options.joint else [_CHECKPOINT, LOCK]:
            (out / name).unlink(missing_ok=True)
    return report | {"quality": quality}


def report_quality(prompting: Prompting, original: str | None, show: Show) -> dict[str, Any]:
    original = original or tuned_from(Checkpoint.open(prompting.model))
    if not original:
        raise ConfigError(f"model {prompting.model!r} does not say what it was tuned from; give --original")
    before, encoder = prompting.open(original, compares=True)
    after = replace(before, target=Target(prompting.model, before.target.device, compares=True))
    check_comparable(before.target, after.target)
    after.target.spec.context(prompting.model, before.window)
    prompts = [ids for ids, _ in encoder.read(prompting.prompts).values()] if prompting.prompts else None
    before.target.load()
    after.target.load()
    torch.manual_seed(0)
    if not prompts:
        written = WrittenPrompts(before.target, encoder, 0, num_held_out(before.target))
        _, prompts = written.take(0, 0, math.inf)
    show("Answering", 0, f"{len(prompts)} prompts, with each model")
    return compare(before.target, after.target, before.answer(prompts), after.answer(prompts))


def _finished_run(options: Options) -> Spent | None:
    """A finished run goes on if it is given more steps or more time than it has had."""
    out = options.out
    if not (out / REPORT).exists():
        return None
    report = Checkpoint(str(out), out).read_json(REPORT)
    try:
        spent, answering = Spent(**report["training"]), 0 if options.data else report["data"]["seconds"]
    except (KeyError, TypeError):
        raise ConfigError(f"{out} already holds {REPORT}; name a new or empty folder") from None
    if report["method"] != options.method or (out / QUALITY).exists() != options.joint:
        raise ConfigError(f"{out} holds a finished run of another kind; name another folder")
    if options.joint and not (out / _CHECKPOINT).exists():
        raise ConfigError(f"{out} holds a finished run without its {_CHECKPOINT}; name another folder")
    minutes = (spent.seconds + answering + 1) / 60  # Both times were rounded.
    if options.steps <= spent.steps if options.steps else options.minutes <= minutes:
        raise ConfigError(
            f"{out} holds a finished run of {spent.steps:,} steps and {minutes:.1f} minutes; "
            "give more --steps or --minutes to go on, or name another folder"
        )
    return spent


def _load_heads(student: Student, folder: Path) -> None:
    stored = {name: each for name, each in load_file(folder / "model.safetensors").items() if name != "d2t"}
    shapes = [{name: each.shape for name, each in own.items()} for own in (stored, student.heads.tensors())]
    made_for = Checkpoint(str(folder), folder).read_json("config.json")["specserve"]["target_fingerprint"]
    if shapes[0] != shapes[1] or made_for != student.target.fingerprint:
        raise ConfigError(f"{folder} holds other heads; give the model and the flags that began the run")
    student.heads.load({name: each.to(student.target.device) for name, each in stored.items()})


def _begin(options: Options, writer: Writer, source: Source, show: Show, goes_on: bool) -> Data:
    """Claims the folders, or checks that they are this run's, and gets the answers."""

    def digest(path: Path | None) -> str | None:
        return hashlib.sha256(read_text(path).encode()).hexdigest()[:16] if path else None

    of_data = {
        "--model of fingerprint": writer.target.fingerprint,
        "--prompts of digest": digest(options.prompts),
        "--chat-template of digest": digest(options.chat_template),
        "--raw": options.raw,
        "--max-tokens": options.max_tokens,
        "--max-model-len": writer.window,
    }
    fixed = ("joint", "from_eagle", "depth", "layers", "draft_vocab_size", "seed")
    of_run = {"method": options.method, "--data": str(options.data.resolve()) if options.data else None}
    of_run |= {f"--{key.replace('_', '-')}": getattr(options, key) for key in fixed}
    folder = options.data or options.out / "data"
    check_settings(folder, DATA_SETTINGS, of_data, claim=False)  # A refusal here claims nothing.
    if not goes_on or (options.out / _SETTINGS).exists():  # Without that file, `_load_heads` checks.
        check_settings(options.out, _SETTINGS, of_data | of_run)
    amount, may_grow = (options.answering_seconds, options.num_prompts), goes_on and not options.data
    return collect(
        folder, of_data, writer, source, *amount, options.seed, partial(show, "Answering"), may_grow
    )


def _student(options: Options, target: Target, data: Data, eagle: DraftHead | None) -> Student:
    kind: Callable[..., Student] = Student
    if options.joint:
        from specserve.training.joint import JointStudent  # It needs peft, which is optional.

        kind = JointStudent
    return kind(
        options.method, target, data.examples, options.depth, options.layers, options.draft_vocab_size, eagle
    )


def _finish_joint(options: Options, student: Any, data: Data) -> tuple[list[Example], dict[str, Any]]:
    """Everything is measured on the model as it was stored, rounding included."""
    student.write_model(options.out)
    student.target.unload()
    original = options.open(options.model, compares=True)[0].target
    original.load()
    writer, _ = options.open(str(options.out), compares=True)
    writer.target.load()
    prompts = [example.prompt for example in data.held_out]
    # Both anew and in the same batches: the stored answers may have been cut short.
    before, answers = replace(writer, target=original).answer(prompts), writer.answer(prompts)
    quality = compare(original, writer.target, before, answers)
    write_json(options.out / QUALITY, quality)
    writer.target.dtype = student.target.dtype  # The heads were trained in this type.
    writer.target.load()
    student.target = student.heads.target = writer.target
    return answers, quality


def _write_heads(student: Student, folder: Path) -> None:
    target, vocabulary = student.target, student.vocabulary
    tensors = {name: tensor.to("cpu", torch.bfloat16) for name, tensor in student.heads.tensors().items()}
    if len(vocabulary) < target.spec.vocab_size:
        tensors["d2t"] = torch.from_numpy(vocabulary - np.arange(len(vocabulary)))
    config = student.heads.config()
    if student.method == "eagle3":  # The authors' heads are told apart by this key.
        config["draft_vocab_size"] = len(vocabulary)
    config["specserve"] = {
        "format_version": FORMAT_VERSION,
        "method": student.method,
        "target": target.name,
        "target_fingerprint": target.fingerprint,
    }
    folder.mkdir(exist_ok=True)
    write_whole(folder / "model.safetensors", save(tensors, metadata={"format": "pt"}))
    write_json(folder / "config.json", config)
