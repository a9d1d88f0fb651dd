"""The README's figures are generated from the benchmark page."""

from pages import BENCHMARK_PAGE, README, format_headline_figures, replace_region


def test_readme_figures_match_benchmark_page():
    readme, page = (path.read_text(encoding="utf-8") for path in (README, BENCHMARK_PAGE))
    assert readme == replace_region(readme, "headline", format_headline_figures(page))


def test_headline_figures_follow_changed_table():
    page = BENCHMARK_PAGE.read_text(encoding="utf-8")
    table = (
        "| stock runtime | speedup |\n| --- | --- |\n| a | 3.00x (2 to 4) |\n| b | 1.23x (1 to 2) |"
    )
    figures = format_headline_figures(replace_region(page, "fastest_stock", table))
    assert "fastest stock runtime is b, and the speedup over it is only **1.23x**" in figures
