"""Parity checks of artifacts against the unfused checkpoint, and the `verify` command."""
