"""Generate docs/layers.md from the layer cases.

PYTHONPATH=tests:benchmarks python -m backends.layer_page
"""

from backends.layer_cases import SECTIONS
from pages import format_table, replace_region

from repmaf.backends.registry import BACKENDS
from repmaf.utils.files import write_atomically
from support import ROOT

LAYER_PAGE = ROOT / "docs" / "layers.md"


def render_page(sections):
    """Return the text of the page, with a table for each of `sections`."""
    headings = "layer", *(backend.title for backend in BACKENDS.values())
    tables = []
    for title, cases in sections.items():
        rows = [
            (case.title, *("**no**" if x in case.rejected_by else "yes" for x in BACKENDS))
            for case in cases
        ]
        tables.append(f"## {title}\n\n{format_table([headings, *rows])}")
    return replace_region(LAYER_PAGE.read_text(encoding="utf-8"), "layers", "\n\n".join(tables))


if __name__ == "__main__":
    write_atomically(LAYER_PAGE, render_page(SECTIONS).encode())
