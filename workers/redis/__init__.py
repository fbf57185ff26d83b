"""How replicas and workers reach Redis, and what they keep there."""
