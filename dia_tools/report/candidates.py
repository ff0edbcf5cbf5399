"""The page of dia-report: a table's objects, with stamps from differences."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.errors import InputError
from dia_tools.core.table import Table
from dia_tools.core.threads import split_batches
from dia_tools.report.files import format_unlabeled_lines, parse_ids_and_labels
from dia_tools.report.light_curves import build_light_curves
from dia_tools.report.page import Page, rank_candidates
from dia_tools.report.stamps import render_stamps
from dia_tools.score.grouping import compute_ranks, list_group_members

_STAMP_BATCH_SIZE = 500


def build_page(
    candidates: Table,
    limit: int,
    differences: Iterable[Difference],
    photometry: Sequence[Table],
    title: str,
) -> Page:
    """Return the page of the best `limit` objects of `candidates`, each by its best detection."""
    objects = _group_detections(candidates)
    displayed = objects[:limit]
    parsed = parse_ids_and_labels(candidates)
    table = parsed.take(np.array([rows[0] for rows in displayed], int))
    x, y = table.get_required("x"), table.get_required("y")
    stamps: list[list[str] | None] = [None] * len(table)
    frames = []
    for difference in differences:
        count = _select_difference_rows(candidates, difference).sum()
        frames.append(_summarize_difference(difference, int(count)))
        rows = np.flatnonzero(_select_difference_rows(table, difference))
        for batch in (rows[part] for part in split_batches(len(rows), _STAMP_BATCH_SIZE)):
            for row, urls in zip(batch, render_stamps(difference, x[batch], y[batch]), strict=True):
                stamps[row] = urls
    _check_frames(candidates, frames)
    curves, curve_indices = build_light_curves(parsed, displayed, photometry)
    header, *lines = format_unlabeled_lines(
        candidates.take(np.concatenate([[], *displayed]).astype(int))
    )
    ends = np.cumsum(list(map(len, displayed)), dtype=int)
    return Page(
        table.with_columns({"curve": curve_indices}),
        len(objects),
        header,
        [lines[end - len(rows) : end] for end, rows in zip(ends, displayed, strict=True)],
        stamps,
        Table({name: np.array([f[name] for f in frames], object) for name in (*frames, {})[0]}),
        curves,
        title,
    )


def _group_detections(candidates: Table) -> list[Array]:
    """Return the rows of each track, object or unlinked row, all in the order of their rank."""
    order = rank_candidates(candidates)
    keys = np.arange(len(candidates)) + 0.5
    if (
        "object_rank" in candidates
    ):  # object_id can repeat between the fields that were ranked together
        keys = np.where(np.isnan(candidates["object_rank"]), keys, candidates["object_rank"])
    elif "object_origin" not in candidates:  # else the rows are objects, perhaps of several series
        for values in (candidates.get("object_id"), -candidates.get("track_id")):
            keys = np.where(np.isnan(values), keys, values)
    groups = sorted(list_group_members(compute_ranks(keys[order])), key=lambda ranks: ranks[0])
    return [order[ranks] for ranks in groups]


def _select_difference_rows(table: Table, difference: Difference) -> Array:
    row_mask = np.full(
        len(table), "object_origin" not in table
    )  # an object is on no difference's grid
    key = difference.meta.image_id, difference.ref_id, difference.method
    for name, value in zip(("image_id", "ref_id", "method"), key, strict=True):
        if name in table:
            row_mask &= (table[name] == value.strip()) | (table[name] == "")
    return row_mask


def _check_frames(candidates: Table, frames: Sequence[dict[str, Any]]) -> None:
    matched_count = sum(frame["n_candidates"] for frame in frames)
    if frames and len(candidates) and not matched_count:
        raise InputError(
            f"{candidates.name}: no row matches any --image difference, such as "
            f"{frames[0]['image_id']} by {frames[0]['method']}; pass dia-detect's inputs"
        )
    if matched_count > len(candidates):
        raise InputError(
            f"{candidates.name}: some rows match multiple differences; pass each once, and "
            "keep the columns image_id, ref_id and method"
        )


def _summarize_difference(difference: Difference, candidate_count: int) -> dict[str, Any]:
    """Return the page's row for `difference`, with the names of epochs.csv where it has them."""
    meta, quality = difference.meta, difference.quality
    has_limit = meta.zero_point is not None and quality.flux_limit > 0
    return {
        **vars(quality),
        **{name: getattr(meta, name) for name in ("image_id", "mjd", "filter")},
        **{"ref_id": difference.ref_id, "method": difference.method},
        **{"seeing_fwhm": quality.new_fwhm, "flux_scale": quality.flux_ratio},
        "n_candidates": candidate_count,
        "mag_limit": meta.zero_point - 2.5 * np.log10(quality.flux_limit) if has_limit else None,
    }
