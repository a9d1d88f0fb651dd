"""The commands that only compose lower-level packages: predict, inspect, doctor and demo."""
