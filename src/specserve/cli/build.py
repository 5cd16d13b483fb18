"""`specserve build`. The work is in the specserve_build package."""

import signal
from argparse import Namespace

from specserve.core.files import load_config
from specserve_build import build, print_commands


def run(options: Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step under way is stopped too
    (print_commands if options.dry_run else build)(load_config(options.config, {}))
    return 0
