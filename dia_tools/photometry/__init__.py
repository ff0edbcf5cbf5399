"""Photometry: zero points from catalogs, and light curves from differences."""
