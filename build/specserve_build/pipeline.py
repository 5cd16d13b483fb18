"""The whole build. Every check comes before the first slow step."""

import fcntl
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from specserve.core.config import GIB, Config
from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS
from specserve.triton.repository import write
from specserve.trtllm.manifest import MANIFEST, REPOSITORY, TARGET, EngineInfo, Manifest, build_settings
from specserve_build import repository
from specserve_build.heads import read_head
from specserve_build.machine import Gpu, check_tensorrt_llm, find_gpus
from specserve_build.memory import place
from specserve_build.recipes import make_recipes
from specserve_build.sources import open_sources
from specserve_build.steps import ensure_engine
from specserve_build.vocabulary import read_vocabulary


def print_commands(config: Config) -> None:
    for recipe in make_recipes(config):
        entry = config.drafters.get(recipe.name)
        model = entry.model if entry and recipe.name not in HEADS else config.model
        heads = f", and heads/ from {entry.model or config.model!r}" if entry and recipe.name in HEADS else ""
        print(f"# {recipe.name}: model/ is laid out from {model!r}{heads}")
        print(shlex.join(recipe.convert_command()), shlex.join(recipe.build_command()), "", sep="\n")


def write_repository(config: Config, folder: Path, gibibytes: Sequence[int]) -> None:
    """Writes the model repository that a build would, on GPUs with so much memory each."""
    if folder.exists():
        raise ConfigError(f"--repository: {folder} exists; choose a new folder")
    recipes, gpus = make_recipes(config), [Gpu(f"of {size} GiB", 9.0, size * GIB) for size in gibibytes]
    sources, vocab_size = open_sources(config, recipes)
    specs = {name: source.network.spec for name, source in sources.items()}
    placements = place(recipes, specs, gpus, config.gpu_memory_utilization)
    vocabulary = read_vocabulary(config, sources[TARGET].checkpoint, vocab_size)
    try:
        write(folder, repository.files(recipes, placements, vocabulary))
    except OSError as error:
        raise ConfigError(f"--repository: {error}") from None


def build(config: Config) -> None:
    recipes = make_recipes(config)
    version, gpus = check_tensorrt_llm(recipes), find_gpus()
    sources, vocab_size = open_sources(config, recipes)
    specs = {name: source.network.spec for name, source in sources.items()}
    placements = place(recipes, specs, gpus, config.gpu_memory_utilization)
    for name in sorted(set(sources) & set(HEADS)):
        source = sources[name]
        sources[name] = replace(source, heads=read_head(config.drafters[name], source.network))
    for source in sources.values():
        source.check()  # A download or a check should fail before an hour of building.

    target, vocabulary = recipes[0], read_vocabulary(config, sources[TARGET].checkpoint, vocab_size)
    manifest = Manifest(
        tensorrt_llm=version,
        folder=str(target.root),
        settings=build_settings(config),
        vocab_size=vocab_size,
        embedding_size=specs[target.name].vocab_size,
        logits_size=-(-specs[target.name].vocab_size // target.ranks) * target.ranks,
        guide_eos_ids=vocabulary.stop_token_ids if vocabulary else [],
        num_gpus=len(gpus),
        engines={
            recipe.name: EngineInfo(
                max_model_len=recipe.max_model_len,
                max_draft_len=recipe.max_draft_len,
                gpus=placements[recipe.name].gpus,
            )
            for recipe in recipes
        },
    )
    with _owning(target.root):
        (target.root / MANIFEST).unlink(missing_ok=True)  # `serve` must not start on a mixture of old and new
        for recipe in recipes:
            ensure_engine(recipe, sources[recipe.name], f"TensorRT-LLM {version} on {gpus[0].name}")
        shutil.rmtree(target.root / REPOSITORY, ignore_errors=True)
        write(target.root / REPOSITORY, repository.files(recipes, placements, vocabulary))
        (target.root / f"{MANIFEST}.new").write_text(
            manifest.model_dump_json(indent=1) + "\n", encoding="utf-8"
        )
        (target.root / f"{MANIFEST}.new").replace(target.root / MANIFEST)
    print(f"The engines and their model repository are in {target.root}.")


@contextmanager
def _owning(root: Path) -> Iterator[None]:
    """Keeps a second build out. A build replaces folders here, so it must not be someone's own folder."""
    lock = root / ".specserve-lock"
    try:
        root.mkdir(parents=True, exist_ok=True)
        if not lock.exists() and any(path.name != "lost+found" for path in root.iterdir()):
            raise ConfigError(f"engine_dir: {root} holds other files; choose an empty or new folder")
        with lock.open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
    except BlockingIOError:
        raise ConfigError(f"engine_dir: another build is using {root}") from None
    except OSError as error:
        raise ConfigError(f"engine_dir: {error}") from None
