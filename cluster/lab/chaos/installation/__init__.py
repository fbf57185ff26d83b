"""Chaos on an installation that is already running: a Compose stack or a Helm release."""
