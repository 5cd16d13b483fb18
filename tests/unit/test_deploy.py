"""docker-compose.yml and the files under deploy/, as the programs that read them see them."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from specserve.core.files import load_config
from support import ROOT

PROMETHEUS, GRAFANA = ROOT / "deploy/monitoring/prometheus", ROOT / "deploy/monitoring/grafana"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program} on PATH; see .ci/tools.sh")


def read(path):
    return yaml.safe_load(path.read_bytes())


def compose(*profiles, chosen=""):
    command = ["docker-compose", *(f"--profile={name}" for name in profiles), "config", "--format=json"]
    environment = {**os.environ, "SPECSERVE_CONFIG": chosen}
    services = json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))["services"]
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert not {"cpu", "cuda", "gpu"} & set(service.get("depends_on", ()))
        if "build" in service:
            assert (ROOT / service["build"]["dockerfile"]).exists()
        else:
            assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
    return services


def mounts(service):
    return {volume["target"]: Path(volume["source"]) for volume in service["volumes"]}


@needs("promtool")
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules.test.yml"])
def test_promtool_passes(command):
    subprocess.run(["promtool", *command.split()], cwd=PROMETHEUS, check=True)


def test_each_alert_is_tested_and_links_to_its_runbook_entry():
    rules = [rule for group in read(PROMETHEUS / "rules.yml")["groups"] for rule in group["rules"]]
    alerts = {rule["alert"]: rule for rule in rules if "alert" in rule}
    page = (ROOT / "docs/operations.md").read_text(encoding="utf-8")
    entries = re.findall(r"^### (Specserve\w+)\n\n\*\*(\w+)", page, re.MULTILINE)
    assert {name: severity.lower() for name, severity in entries} == {
        name: rule["labels"]["severity"] for name, rule in alerts.items()
    }
    cases = (PROMETHEUS / "rules.test.yml").read_text(encoding="utf-8")
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook"] == f"docs/operations.md#{name.lower()}"
        assert f'alertname="{name}"' in cases


@needs("docker-compose")
@pytest.mark.parametrize(
    ("name", "chosen", "file"),
    [
        ("cpu", "", "default"),
        ("cuda", "configs/heads.yaml", "heads"),
        ("gpu", "", "smollm2-gpu"),
        ("gpu", "configs/vicuna-7b.yaml", "vicuna-7b"),
    ],
)
def test_compose_accepts_each_server(name, chosen, file):
    services = compose(*{name} - {"cpu"}, chosen=chosen)
    assert set(services) == {"cpu", name}
    assert mounts(services[name])["/etc/specserve/config.yaml"] == ROOT / f"configs/{file}.yaml"
    assert mounts(services[name])["/etc/specserve/configs"] == ROOT / "configs"
    assert services[name]["environment"]["SPECSERVE_HOST_CONFIG"] == f"configs/{file}.yaml"
    assert ("nvidia" in str(services[name].get("deploy"))) == (name != "cpu")


@needs("docker-compose")
def test_monitoring_and_locust_find_either_server():
    assert set(compose("monitoring")) == {"cpu", "prometheus", "grafana"}
    assert set(compose("loadtest")) == {"cpu", "locust"}
    services = compose("cuda", "gpu", "monitoring", "loadtest")
    (job,) = read(PROMETHEUS / "prometheus.yml")["scrape_configs"]
    for name in ("cpu", "cuda", "gpu"):
        (alias,) = services[name]["networks"]["default"]["aliases"]
        assert job["static_configs"] == [{"targets": [f"{alias}:8002"]}]
        assert services["locust"]["command"] == ["--host", f"{alias}:8001"]
    assert "SPECSERVE_API_KEY" in services["locust"]["environment"]
    assert mounts(services["prometheus"])["/etc/prometheus"] == PROMETHEUS
    assert mounts(services["grafana"]) == {"/etc/grafana/provisioning": GRAFANA}


def test_grafana_is_given_the_dashboard_and_the_source_that_it_names():
    (source,) = read(GRAFANA / "datasources/prometheus.yml")["datasources"]
    (provider,) = read(GRAFANA / "dashboards/provider.yml")["providers"]
    (path,) = (GRAFANA / Path(provider["options"]["path"]).relative_to("/etc/grafana/provisioning")).glob(
        "*.json"
    )
    dashboard = json.loads(path.read_bytes())
    users = [each for each in dashboard["panels"] + dashboard["templating"]["list"] if each["type"] != "row"]
    assert {each["datasource"]["uid"] for each in users} == {source["uid"]}
    assert (
        source["jsonData"]["timeInterval"] == read(PROMETHEUS / "prometheus.yml")["global"]["scrape_interval"]
    )


@pytest.mark.parametrize(
    ("chosen", "used", "warns"),
    [
        ("configs/my own.yaml", "configs/my own.yaml", False),
        ("./configs/my own.yaml", "configs/my own.yaml", False),
        ("/elsewhere/configs/my own.yaml", "config.yaml", True),
        ("", "config.yaml", False),  # the image, without compose
    ],
)
def test_a_container_reads_its_file_through_the_folder_where_it_can(tmp_path, chosen, used, warns):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/my own.yaml").touch()
    (tmp_path / "specserve").write_text('#!/bin/sh\necho "$1 $3"\n', encoding="utf-8")
    (tmp_path / "specserve").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SPECSERVE_HOST_CONFIG": chosen}
    command = [ROOT / "deploy/start.sh", tmp_path, "--build"]
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=True)
    assert result.stdout.splitlines() == [f"build {tmp_path / used}", f"serve {tmp_path / used}"]
    assert ("needs a restart" in result.stderr) == warns


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("model: a  # device: cuda", " --device cuda"),
        ("device: cpu", " --device cuda"),
        ("device: 'cuda:1'", ""),
    ],
)
def test_the_cuda_container_puts_any_configuration_on_a_gpu(tmp_path, text, flags):
    (tmp_path / "config.yaml").write_text(text, encoding="utf-8")
    (tmp_path / "specserve").write_text('#!/bin/sh\necho "$@"\n', encoding="utf-8")
    (tmp_path / "specserve").chmod(0o755)
    command, path = ["bash", ROOT / "deploy/start.sh", tmp_path, "--cuda"], f"{tmp_path}:{os.environ['PATH']}"
    assert subprocess.check_output(command, env={"PATH": path}, text=True).endswith(f"0.0.0.0{flags}\n")


@pytest.mark.parametrize("pool", ["interactive", "batch"])
def test_the_kubernetes_manifests(pool, tmp_path):
    assert f"{pool}.yaml" in read(ROOT / "deploy/kubernetes/kustomization.yaml")["resources"]
    text = (ROOT / f"deploy/kubernetes/{pool}.yaml").read_text(encoding="utf-8")
    settings, deployment, service, scaler = objects = list(yaml.safe_load_all(text))
    for each in objects:
        kubernetes_validate.validate(each, "1.31", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(service | {"spec": {"prots": []}}, "1.31", strict=True)

    (tmp_path / "config.yaml").write_text(settings["data"]["config.yaml"], encoding="utf-8")
    config, pod = load_config(tmp_path / "config.yaml", {}), deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert {f"{port['name']}_port": port["containerPort"] for port in container["ports"]} == config.ports
    assert pod["spec"]["terminationGracePeriodSeconds"] > config.shutdown_grace_seconds + 10
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    page = (ROOT / "docs/operations.md").read_text(encoding="utf-8")  # which lists exactly what is published
    assert all(f"| `{each['pods']['metric']['name']}` |" in page for each in scaler["spec"]["metrics"])
