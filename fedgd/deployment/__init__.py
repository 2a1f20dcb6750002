"""Runs whose nodes are other processes: on Ray, or on a SuperLink with SuperNodes."""
