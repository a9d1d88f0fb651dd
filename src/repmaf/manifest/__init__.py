"""The manifest: an artifact's inputs, outputs, origin and expected outputs."""
