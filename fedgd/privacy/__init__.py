"""Differential privacy: the mechanisms, their accounts, and what they promise in words."""
