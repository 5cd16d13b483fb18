"""`specserve examples`: writes out the files of a checkout that an installed package's user needs."""

from argparse import Namespace
from pathlib import Path

from specserve.bench.output import writing
from specserve.core.errors import ConfigError

# pyproject.toml puts each of these into the wheel, under its first name.
_IN_CHECKOUT = {
    "configs": "configs",
    "monitoring": "deploy/monitoring",
    "locustfile.py": "client/locustfile.py",
}
_LEFT_OUT = ("heads.yaml", "rules.test.yml")  # The first needs the checkout's heads.


def run(options: Namespace) -> int:
    package, copies = Path(__file__).parents[1], {}
    for name, place in _IN_CHECKOUT.items():
        root = package / "examples" / name if (package / "examples").is_dir() else package.parents[1] / place
        for file in [root, *root.rglob("*")]:
            if file.is_file() and file.name not in _LEFT_OUT:
                copies[options.folder / name / file.relative_to(root)] = file
    with writing(options.folder):
        for target, file in copies.items():
            if target.exists() and target.read_bytes() != file.read_bytes():
                raise ConfigError(f"{target} is there already, and differs; name another folder")
        for target, file in copies.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
    print(*sorted(copies), sep="\n")
    return 0
