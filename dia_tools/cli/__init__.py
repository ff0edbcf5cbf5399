"""One thin module per command: parse, read, call, write."""
