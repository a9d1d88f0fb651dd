"""The command line: flags generated from `repmaf.options`, and reports rendered as text."""
