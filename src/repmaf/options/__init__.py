"""One options dataclass per command, from which the API signatures and the flags are generated.

This package imports only the standard library at import time, so that `--help` stays fast.
"""
