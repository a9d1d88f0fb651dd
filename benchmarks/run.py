"""Check parity, then measure speed. Equivalent to `repmaf bench`."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
from launch import launch_command

if __name__ == "__main__":
    launch_command("bench")
