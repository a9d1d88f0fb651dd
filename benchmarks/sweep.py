"""Export each model family to every format, and write the table into docs/benchmarks.md.

python sweep.py DIRECTORY

DIRECTORY caches the outcomes and ONNX files, so a second run repeats only the failed exports.
"""

import sys
from pathlib import Path

from figures import write_section
from sections.families import run_sweep

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_section("families", run_sweep(Path(sys.argv[1])))
