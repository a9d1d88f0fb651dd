"""One package per artifact format, with its file handling, exporter and sessions."""
