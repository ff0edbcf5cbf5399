"""Implementation of `io.tables`: headers, rows and cells of delimited text."""
