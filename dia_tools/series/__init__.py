"""A series of frames against one reference: objects and their light curves."""
