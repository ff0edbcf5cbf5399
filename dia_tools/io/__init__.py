"""File and stream I/O: the only package that handles keywords, bytes and 1-based coordinates."""
