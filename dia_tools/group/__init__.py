"""Linking of detections between epochs, and catalog cross-matching."""
