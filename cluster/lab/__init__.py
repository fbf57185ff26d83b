"""The sandbox, the audit, fault runs and benchmarks. The scheduler never imports this package."""

from pathlib import Path

# `python -m cluster.lab.kubelets` is a released command, so that name must find the module.
__path__.append(str(Path(__file__).with_name("sandbox")))
