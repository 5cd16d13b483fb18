"""Prepares the folder, the flags and the environment that Triton is started with."""

import shutil
from urllib.parse import quote

import yaml

from specserve.core.config import API_KEY_VARIABLE, Config
from specserve.core.reload import Source
from specserve.triton.deployment import Deployment
from specserve.triton.install import Install
from specserve.triton.wire import CONFIG_VARIABLE, NAME_VARIABLE, REVISION_VARIABLE, RUN_VARIABLE, RunFolder
from specserve.trtllm.scope import declare_scope

EXIT_SECONDS = 5  # Requests in flight have this long once Triton is asked to stop.


def fill(folder: RunFolder, config: Config, deployment: Deployment, source: Source | None) -> dict[str, str]:
    """Triton 2.51's stubs open only ASCII paths, so they get links. Returns the user's name for each link."""
    values = config.model_dump(mode="json", exclude_unset=True)
    values |= deployment.settings
    sections = {"target": values} | {entry["method"]: entry for entry in values.get("speculative_config", ())}
    names = {}
    for role, checkpoint in {"target": deployment.target, **deployment.drafters}.items():
        link = folder.path / f"{role}.link"  # No link's name is the start of another's.
        link.symlink_to(checkpoint.folder.resolve())
        sections[role]["model"] = str(link)
        sections[role].pop("revision", None)  # The link leads to it.
        names[str(link)] = checkpoint.name
    if "engine_dir" in values:
        (folder.path / "engines").symlink_to(values["engine_dir"])
        values["engine_dir"] = str(folder.path / "engines")
    folder.config.write_text(yaml.safe_dump(values), encoding="utf-8")
    if source:
        link = folder.path / "source.yaml"
        link.symlink_to(source.path.absolute())  # The path is not resolved, as its links may change.
        names[str(link)] = str(source.path)
        folder.write_source(source.model_copy(update={"path": link}))
    shutil.copytree(deployment.repository, folder.path / "models")
    declare_scope(folder.path / "models")
    folder.cancelled.mkdir()
    (folder.path / "empty").mkdir()  # The stubs run here, since their working directory leads sys.path.
    return names


def command(install: Install, config: Config, deployment: Deployment, folder: RunFolder) -> list[str]:
    # A BLS call holds a pool thread until its response, and each request in flight may be in one.
    pool = max(512, config.max_num_seqs + config.max_queue + 64)
    return [
        *deployment.wrapper,
        str(install.binary),
        f"--model-repository={folder.path / 'models'}",
        f"--backend-directory={install.backends(folder.path / 'backends')}",
        f"--backend-config=python,thread-pool-size={pool}",
        f"--backend-config=python,shm-region-prefix-name={folder.shm_prefix}",
        *(["--model-control-mode=explicit", "--load-model=*"] if config.allow_model_control else []),
        "--disable-auto-complete-config",
        "--pinned-memory-pool-byte-size=0",  # Every tensor here is small and on the CPU.
        f"--exit-timeout-secs={EXIT_SECONDS}",
        # One large request kills Triton 2.51's HTTP server, so only the proxy may reach any of its ports.
        f"--http-address=unix:{folder.http_socket}",
        f"--metrics-address=unix:{folder.metrics_socket}",
        f"--grpc-address={folder.grpc_address.rpartition(':')[0]}",
        f"--grpc-port={folder.grpc_address.rpartition(':')[2]}",
        *deployment.flags,
    ]


def environment(
    install: Install, config: Config, deployment: Deployment, folder: RunFolder
) -> dict[str, str]:
    return {
        **install.environment(),
        **deployment.environment,
        NAME_VARIABLE: quote(config.model),
        REVISION_VARIABLE: quote(config.revision or ""),
        CONFIG_VARIABLE: str(folder.config),
        RUN_VARIABLE: str(folder.path),
        API_KEY_VARIABLE: "",  # Only the proxy and the gateway need it.
    }
