"""The index of devices and their claims, which several plugins read."""
