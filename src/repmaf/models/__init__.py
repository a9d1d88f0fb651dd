"""The model adapter, the built-in networks, and models from timm or from user code."""
