"""Columns that dia-group appends."""

from dia_tools.core.columns.column import Column

TITLE = "Groups"
COLUMNS = (
    Column("object_id", "", "d", "Shared by the detections at one position; 1 is the strongest"),
    Column("n_epochs", "", "d", "Number of new frames in which that object was detected"),
    Column("is_mover", "", "d", "1 if the detection is part of a track"),
    Column("track_id", "", "d", "Shared by the detections of one likely moving source"),
    Column(
        "track_speed", "″/h or px/h", ".4g", "Track speed; empty for motion within one difference"
    ),
    Column("track_angle", "deg", ".1f", "Direction of motion: east of north, or from +y to −x"),
    Column("match_name", "", "s", "The nearest catalog source: its name, or else its row number"),
    Column("match_separation", "″ or px", ".3f", "Distance to it; pixels if matched by x, y"),
    Column("match_catalog", "", "s", "The catalog of that source"),
)
