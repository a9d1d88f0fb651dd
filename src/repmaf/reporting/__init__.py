"""The format comparison of `repmaf report`: its schema and its HTML page."""
