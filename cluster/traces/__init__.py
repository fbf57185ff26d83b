"""Reads Berth's traces from Jaeger, and says where the time went."""
