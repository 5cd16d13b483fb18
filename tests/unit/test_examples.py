import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from specserve.cli.main import main
from specserve.core.files import load_config
from support import ROOT


def files_in(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_wheel_writes_out_what_the_checkout_does(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    command = [sys.executable, "-m", "specserve", "examples", "wheel"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, check=True)
    assert main(["examples", str(tmp_path / "checkout")]) == 0
    written = files_in(tmp_path / "wheel")
    assert written == files_in(tmp_path / "checkout")
    assert {"locustfile.py", "configs/tiny.yaml", "monitoring/grafana/dashboards/specserve.json"} <= set(
        written
    )
    assert all(load_config(each, {}) for each in (tmp_path / "wheel/configs").iterdir())
    assert {each.name for each in site.rglob("*.html")} == {"page.html", "frame.html"}


def test_an_edited_file_is_never_replaced(tmp_path, capsys):
    assert [main(["examples", str(tmp_path)]) for _ in range(2)] == [0, 0]
    (tmp_path / "locustfile.py").write_bytes(b"mine")
    assert main(["examples", str(tmp_path)]) == 1
    assert "locustfile.py is there already, and differs" in capsys.readouterr().err
    assert (tmp_path / "locustfile.py").read_bytes() == b"mine"
