"""Handing filter and score work to the workers, by node shard."""
