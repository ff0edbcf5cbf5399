"""The study of Sánchez et al. (2019). `make study` runs it; docs/study.md describes it."""
