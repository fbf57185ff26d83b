"""The sandbox, fault runs and benchmarks. The scheduler never imports this package."""
