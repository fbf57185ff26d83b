"""What replicas and workers both need to keep running: time limits and outage reports."""
