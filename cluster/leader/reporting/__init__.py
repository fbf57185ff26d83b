"""Telling the outside what happened: conditions, events, metrics and spans."""
