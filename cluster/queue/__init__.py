"""The one owner of pending pods. It has no I/O, and is told the time."""
