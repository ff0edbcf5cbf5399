"""Numerical routines shared by the pipeline stages."""
