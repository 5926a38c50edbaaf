"""Packed rows: each document gets the result that it would get alone."""
