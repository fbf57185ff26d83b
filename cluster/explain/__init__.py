"""Answers for people: gathered by `inquiry`, worded by `report`, and printed by `terminal`."""
