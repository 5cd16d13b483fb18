"""`specserve build`. The work is in the specserve_build package."""

import signal
from argparse import Namespace

from specserve.cli import settings
from specserve.core.errors import ConfigError
from specserve_build import build, print_commands, write_repository


def run(options: Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step under way is stopped too
    config = settings.read(options).config
    if options.repository:
        if not options.dry_run:
            raise ConfigError("--repository: needs --dry-run, as a build writes its own in engine_dir")
        write_repository(config, options.repository, options.gpu_gib)
    (print_commands if options.dry_run else build)(config)
    return 0
