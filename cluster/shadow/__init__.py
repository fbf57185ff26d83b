"""Watches another scheduler at work, and says where Berth would have decided otherwise."""
