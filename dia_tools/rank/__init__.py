"""Ranking of objects as counterparts of a gravitational-wave event."""
