"""The objects in a table and their observations, whichever command wrote the table."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.group.objects import identify_objects
from dia_tools.group.positions import compute_points, has_sky_position
from dia_tools.group.sky import convert_to_angles
from dia_tools.io.tables import get_texts
from dia_tools.score.grouping import compute_ranks

DETECTION_SNR = 5
MJD_RANGE = 15020, 100000  # excludes Julian dates, years and GPS seconds
_CELL_SIZE = 10  # arcseconds; exceeds the scatter of one object's detections
_MIN_MOTION = 1  # arcseconds between the forced positions of one light curve
_NUMERIC_COLUMNS = "ra", "dec", "mjd", "snr", "mag", "mag_err", "mag_limit", "zp_err", "flags"
# The observations that a row of dia-series's objects.csv describes, besides its peak.
_SUMMARY_COLUMNS = (
    {"mjd": "first_mjd", "mag": "first_mag", "mag_err": "first_mag_err", "filter": "first_filter"},
    {"mjd": "last_mjd"},
    {"mjd": "limit_mjd", "mag_limit": "limit_mag", "filter": "limit_filter"},
)


@dataclass(frozen=True)
class Objects:
    """The objects of `table`, numbered in the order of their first rows."""

    table: Table
    indices: Array  # the object of each row
    first_rows: Array
    observations: Table  # _NUMERIC_COLUMNS, filter, object, is_detection and is_limit

    def __len__(self) -> int:
        return len(self.first_rows)

    @property
    def detections(self) -> Table:
        """The observations with a significant positive flux."""
        return self.observations.take(self.observations["is_detection"])

    def reduce_rows(self, function: np.ufunc, column: str) -> Array:
        """Return `np.fmin` or `np.fmax` of `column` over each object's rows."""
        return _reduce_groups(function, self.table.get(column), self.indices, len(self))

    def reduce_detections(self, function: np.ufunc, column: str) -> Array:
        """Return `np.fmin` or `np.fmax` of `column` over each object's detections."""
        detections = self.detections
        return _reduce_groups(function, detections[column], detections["object"], len(self))

    def compute_positions(self) -> tuple[Array, Array]:
        """Return the ra and dec of each object: the mean of its rows, weighted by snr²."""
        vectors = compute_unit_vectors(*map(self.table.get_required, ("ra", "dec")))
        weights = np.fmax(self.table.get("snr") ** 2, 1)
        sums = [np.bincount(self.indices, weights * axis, len(self)) for axis in vectors.T]
        return convert_to_angles(np.transpose(sums))

    def find_moving(self) -> Array:
        """Return a mask of the objects that have is_mover, or whose forced position changes."""
        is_moving = self.reduce_rows(np.fmax, "is_mover") == 1
        is_forced = "flux" in self.table and "sign" not in self.table
        if is_forced and len(self) and has_sky_position(self.table).all():
            points = compute_points(self.table, True)
            offsets = np.linalg.norm(points - points[self.first_rows[self.indices]], axis=1)
            is_moving[self.indices[offsets > _MIN_MOTION]] = True
        return is_moving

    def get_ids(self) -> Array:
        """Return each object's identifier as text: object_id, id, or else its row number."""
        column = next((name for name in ("object_id", "id") if name in self.table), None)
        ids = get_texts(self.table, column) if column else np.arange(1, len(self.table) + 1)
        return ids[self.first_rows].astype(str).astype(object)


def is_summary(table: Table) -> bool:
    """Return whether `table` has one row per object, like dia-series's objects.csv."""
    return "first_mjd" in table


def get_times(table: Table) -> Array:
    """Return the column mjd; raise InputError if a value is missing or is not an MJD."""
    return check_times(table.get_required("mjd"), table.name)


def check_times(mjd: Array, table_name: str) -> Array:
    """Return `mjd`; raise InputError if a value is outside MJD_RANGE."""
    if len(invalid := mjd[(mjd < MJD_RANGE[0]) | (mjd > MJD_RANGE[1])]):
        raise InputError(f"{table_name}: mjd is {invalid[0]}; expected a modified Julian date")
    return mjd


def collect_objects(table: Table) -> Objects:
    """Return the objects of a table of candidates, of light curves or of object summaries."""
    _, first_rows, labels = np.unique(_label_rows(table), return_index=True, return_inverse=True)
    indices = compute_ranks(first_rows)[labels]
    observations = _build_observations(table, indices)
    if is_summary(table):
        parts = [observations]
        # A moving object's position holds only at the time of its peak.
        is_fixed = table.get("is_mover") != 1
        for names in _SUMMARY_COLUMNS:
            sources = {"ra": "ra", "dec": "dec", **names}
            columns = {name: table[source] for name, source in sources.items() if source in table}
            part = _build_observations(Table({"object": indices, **columns}), indices)
            parts.append(part.take(is_fixed & np.isfinite(part["mjd"])))
        observations = Table.concatenate(parts)
    return Objects(table, indices, np.sort(first_rows), observations)


def _label_rows(table: Table) -> Array:
    """Return a number for each row of `table` that the rows of one object share."""
    is_light_curve = "sign" not in table and "id" in table
    column = "object_id" if "object_id" in table else "id" if is_light_curve else None
    if not len(table) or is_summary(table) or (column is None and "sign" not in table):
        return np.arange(len(table))
    if column is None:
        labels = identify_objects(table)
        return np.where(np.isnan(labels), np.arange(len(table)), labels)
    texts = get_texts(table, column)
    labels = np.where(texts == "", -1 - np.arange(len(table)), compute_ranks(texts))
    if not has_sky_position(table).all():
        return labels
    # Identifiers repeat between fields whose tables were concatenated, so rows are linked only if
    # they are in adjacent cells or, as for a moving object, consecutive in a light curve.
    cells = np.column_stack([compute_points(table, True) // _CELL_SIZE, 2 * labels])
    cells, nodes = np.unique(cells, axis=0, return_inverse=True)
    edges = KDTree(cells).query_pairs(1, p=np.inf, output_type="ndarray")
    is_continued = is_light_curve & (np.diff(labels) == 0) & (np.diff(table.get("mjd")) > 0)
    if "ref_id" in table:  # another field may have been observed later
        is_continued &= table["ref_id"][1:] == table["ref_id"][:-1]
    edges = np.vstack([edges, np.column_stack([nodes[:-1], nodes[1:]])[is_continued]])
    graph = coo_array((np.ones(len(edges)), edges.T), shape=(len(cells), len(cells)))
    return connected_components(graph, directed=False)[1][nodes]


def _build_observations(table: Table, indices: Array) -> Table:
    """Return the rows of `table`, classified as detections, upper limits or neither."""
    columns = {name: table.get(name) for name in _NUMERIC_COLUMNS}
    snr, has_limit = columns["snr"], np.isfinite(columns["mag_limit"])
    is_negative = (snr < 0) | (table.get("flux") < 0) | (table.get("sign") < 0)
    if "sign" in table:
        # A rejected candidate does not date an object that has an accepted one.
        is_accepted = ~is_negative & (table.get("is_real") != 0)
        is_detection = is_accepted | (~is_negative & ~np.isin(indices, indices[is_accepted]))
        is_limit = np.zeros(len(table), bool)
    else:
        is_unmeasured = np.isnan(snr) & ~has_limit & ("flux" not in table)
        is_detection = np.isfinite(columns["mag"]) | (snr >= DETECTION_SNR) | is_unmeasured
        is_detection &= ~is_negative
        is_limit = has_limit & ~is_detection & ~(np.abs(snr) >= DETECTION_SNR)
        is_limit &= ~(columns["flags"] > 0)
    is_valid = np.nan_to_num(columns["flags"]).astype(int) & (bits.NO_DATA | bits.SATURATED) == 0
    columns["mag"] = np.where(is_detection & is_valid, columns["mag"], np.nan)
    filters = table["filter"] if "filter" in table else np.full(len(table), "", object)
    columns |= {"filter": filters, "object": indices}
    return Table({**columns, "is_detection": is_detection, "is_limit": is_limit}, table.name)


def _reduce_groups(function: np.ufunc, values: Array, groups: Array, count: int) -> Array:
    result = np.full(count, np.nan)
    function.at(result, groups, values)
    return result
