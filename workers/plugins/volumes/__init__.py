"""The four volume plugins."""
