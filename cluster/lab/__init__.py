"""The sandbox, the audit, fault runs and benchmarks. The scheduler never imports this package."""
