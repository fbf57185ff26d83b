"""Logs, metrics, traces, probes and the status page."""
