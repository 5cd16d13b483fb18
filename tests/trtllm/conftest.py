import pytest

from standin.machine import Machine


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "machine")


@pytest.fixture
def in_machine(machine, monkeypatch):
    """This process as if it ran on the machine, which spares the start of another."""
    for name, value in machine.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend(machine.environment["PYTHONPATH"])
    return machine
