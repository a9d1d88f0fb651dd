"""The public API: one thin, documented function per command."""
