"""Deciding which node: the model, the plugins, the engine and the Celery worker."""

__version__ = "0.3.0"
