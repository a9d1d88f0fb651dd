"""The checkpoint format, and safe loading of files from other trainers."""
