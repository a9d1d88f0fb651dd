"""Building, verifying and timing candidates for comparison."""
