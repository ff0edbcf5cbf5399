"""Matching of candidates to a truth table, and detection metrics."""

MATCH_RADIUS = 3.0  # pixels
