"""Who leads and what waits: the election, the commit log and the queues."""
