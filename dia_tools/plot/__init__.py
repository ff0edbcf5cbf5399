"""Plots of tables. Each plot kind is a function that draws a `Table` on a matplotlib figure."""
