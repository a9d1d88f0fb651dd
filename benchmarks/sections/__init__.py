"""The tables of docs/benchmarks.md, which figures.py measures."""
