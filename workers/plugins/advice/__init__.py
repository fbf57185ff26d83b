"""What the built-in filters tell `berth explain`. Nothing here affects a placement."""
