"""The worker process: Celery's app, its consumer and its one task."""
