"""The path-ensemble form of vision transformers."""
