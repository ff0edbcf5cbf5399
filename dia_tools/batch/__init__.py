"""Batch processing: a work directory for Make, and SLURM job arrays that run it."""
