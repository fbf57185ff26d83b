"""Kubernetes' dialect of CEL, for device selectors, on Google's C++ runtime.

It stands apart from the plugins, so that the process in `confinement` starts without them.
"""
