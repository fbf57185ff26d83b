"""Carrying decisions out: intents, binds, fences, claims and evictions."""
