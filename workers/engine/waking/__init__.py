"""Which parked units a change could help."""
