"""Coordinating: the API server, leadership, queues, the scheduling cycle and its tools."""
