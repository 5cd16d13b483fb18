import pytest

from support import save_tiny


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny model with the seven layers that EAGLE-3 needs, and an EOS."""
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=7, eos_token_id=7)
