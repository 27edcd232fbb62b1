"""The `unswayed` command. Nothing heavy is imported until a command runs."""

import os
import sys

from unswayed.core.errors import UnswayedError


def main() -> None:
    from unswayed.cli.commands import app

    # So that package.module:name finds the user's own files, as `python -m` would.
    sys.path.append("")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app(prog_name="unswayed")
    except UnswayedError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{where}.")
