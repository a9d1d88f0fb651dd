"""The launcher of the scripts in this repository, which explains how to install repmaf.

This file and those scripts must run on any Python, even 2.7, to report the required version.
"""

import os
import sys

ROOT = os.path.dirname(os.path.abspath(__file__))
MIN_PYTHON_VERSION = (3, 10)  # For a device install.


def launch_command(*command):
    # type: (str) -> None
    """Run the repmaf subcommand `command` with the script's arguments."""
    if sys.version_info[:2] < MIN_PYTHON_VERSION:
        _exit_with_error("repmaf requires Python 3.14, but this is %d.%d." % sys.version_info[:2])
    try:
        from repmaf.cli.app import main
    except ImportError as error:
        _exit_with_error("repmaf is not installed in this Python (%s)." % error)
    main(list(command) + sys.argv[1:])


def _exit_with_error(message):
    # type: (str) -> None
    venv_directory = os.path.join(ROOT, ".venv")
    activate = ".venv\\Scripts\\activate" if os.name == "nt" else ". .venv/bin/activate"
    instructions = "`%s`" % activate
    if not os.path.isdir(venv_directory):
        instructions = "`make install` (or the steps in README.md), then " + instructions
    sys.stderr.write("Error: %s\nIn %s, run %s.\n" % (message, ROOT, instructions))
    sys.exit(2)
