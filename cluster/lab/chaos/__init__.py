"""Faults on real processes in a sandbox, judged by the audit."""
