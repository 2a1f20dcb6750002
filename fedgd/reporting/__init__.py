"""A run's report, made from its summary and history alone."""

from fedgd.reporting.page import render

__all__ = ["render"]
