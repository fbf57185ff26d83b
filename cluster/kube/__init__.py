"""The API server: credentials, requests, list and watch, and the writes a scheduler makes."""
