"""The data that travels between stages."""
