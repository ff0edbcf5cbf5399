"""The files that HOTPANTS reads and writes."""
