"""Reads a KubeSchedulerConfiguration. `documents` and `validation` also serve for manifests."""

from workers.config.loading import ConfigError, Loaded, load, loads

__all__ = ["ConfigError", "Loaded", "load", "loads"]
