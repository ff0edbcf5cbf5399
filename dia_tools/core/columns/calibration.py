"""Columns of dia-calibrate's table of stars, in addition to those shared with candidates."""

from dia_tools.core.columns.column import Column

TITLE = "Calibration stars"
COLUMNS = (
    Column("catalog_mag", "mag", ".4f", "Catalog magnitude; `id` is the star's catalog row"),
    Column("mag_residual", "mag", ".4f", "Catalog minus fitted magnitude, with slope and color"),
    Column("is_inlier", "", "d", "1 for a RANSAC inlier, else 0; empty if flagged or below 5σ"),
)
