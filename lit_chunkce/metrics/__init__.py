"""Metrics, each a sum over ``TokenStats``."""
