"""Helpers shared by the I/O, fault and property tests and the fuzzer."""
