"""Catalogs and templates from online services: the only package that uses the network."""
