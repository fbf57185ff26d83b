"""What a replica does while it leads, and the cache that keeps a standby ready to."""
