"""Reading of sky maps, and of the columns of galaxy and veto catalogs."""

import re
import warnings

import astropy_healpix as healpix
import numpy as np
from astropy.io import fits

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DiaWarning, InputError, UsageError
from dia_tools.core.table import Table, normalize_column_name
from dia_tools.group.observations import MJD_RANGE, check_times
from dia_tools.io.catalogs import find_column, get_catalog_numbers, get_source_names, read_catalog
from dia_tools.io.fits_reader import open_fits
from dia_tools.io.times import read_mid_exposure
from dia_tools.rank.hosts import convert_redshifts
from dia_tools.rank.skymap import MAX_LEVEL, SkyMap

_NORMALIZATION_TOLERANCE = 0.05
_DISTANCE_COLUMNS = tuple(
    stem + suffix
    for suffix in ("_mpc", "mpc", "_(mpc)", "_[mpc]", "(mpc)", "[mpc]", "")
    for stem in ("dl", "d_l", "lumdist", "luminosity_distance", "dist", "distance")
)
_REDSHIFT_COLUMNS = "zcmb", "z_cmb", "redshift", "zhelio", "z_helio", "zspec", "z_spec", "z"
_MAX_MEDIAN_REDSHIFT = 5  # larger values are magnitudes or velocities
_MAX_DISTANCE_RATIO = 3  # of a catalog's distances to those from its redshifts
# band: r minus the band's magnitude for a typical nearby galaxy; in order of preference
_GALAXY_COLORS = {"r": 0.0, "R": 0.2, "i": 0.4, "V": -0.4, "g": -0.7, "B": -1.1}
_GALAXY_COLORS |= {"J": 2.0, "K": 3.0, "W1": 3.0}
_MAGNITUDE_PATTERN = "{0}(?i:_?mag|MeanKronMag)|(?i:mag_){0}"


def read_skymap(path: str) -> SkyMap:
    """Return the flat or multi-order HEALPix probability map at `path`."""
    with open_fits(path) as file:
        hdu = next((hdu for hdu in file.hdus if "ORDERING" in hdu.header), None)
        if not isinstance(hdu, fits.BinTableHDU):
            raise InputError(f"{file.name}: not a HEALPix sky map: no table has the card ORDERING")
        header, ordering = hdu.header, hdu.header["ORDERING"].upper()
        if str(header.get("COORDSYS", "C")).upper() not in ("C", "Q", "ICRS", "EQUATORIAL"):
            raise InputError(f"{file.name}: COORDSYS is '{header['COORDSYS']}'; expected C (ICRS)")
        columns = {name.upper(): hdu.data[name].reshape(-1) for name in hdu.columns.names}
        trigger = read_mid_exposure(header, None) or read_mid_exposure(file.hdus[0].header, None)
        if ordering == "NUNIQ":
            level, index = healpix.uniq_to_level_ipix(columns["UNIQ"].astype(np.int64))
            ranges = np.array([index, index + 1]) << 2 * (MAX_LEVEL - level)
            order = np.argsort(ranges[0])
            columns = {name: values[order] for name, values in columns.items()}
            ranges, area = ranges[:, order], np.pi / 3 / 4.0 ** level[order]
            density = columns["PROBDENSITY"].astype(float)
        else:
            values = columns.get("PROB", next(iter(columns.values())))
            is_complete = (
                len(values) == 12 * header.get("NSIDE", round((len(values) / 12) ** 0.5)) ** 2
            )
            if ordering not in ("NESTED", "NEST", "RING") or not is_complete:
                raise InputError(
                    f"{file.name}: ORDERING is '{ordering}' with {len(values)} pixels; expected a "
                    "NUNIQ map, or a NESTED or RING map of the whole sky"
                )
            ranges, area = None, 4 * np.pi / len(values)
            density = np.divide(values, area, dtype=float)
    np.fmax(density, 0, out=density)  # NaN and HEALPix's UNSEEN value
    if not abs((total := np.sum(density * area)) - 1) < _NORMALIZATION_TOLERANCE:
        raise InputError(f"{file.name}: not a probability map: its sum is {total:.4g}, not 1")
    has_distance = columns.keys() >= {"DISTMU", "DISTSIGMA"}
    distances = (columns["DISTMU"], columns["DISTSIGMA"]) if has_distance else None
    ordering = "ring" if ordering == "RING" else "nested"
    return SkyMap(density, area, ordering, ranges, distances, trigger)


def parse_trigger(text: str) -> float:
    """Return the MJD of `text`, which is an MJD or an ISO 8601 time that is UTC by default."""
    try:
        mjd: float | None = float(text)
    except ValueError:
        is_ascii = text.isascii() and text.isprintable()
        mjd = read_mid_exposure(fits.Header({"DATE-OBS": text}), None) if is_ascii else None
    if mjd is None or not MJD_RANGE[0] < mjd < MJD_RANGE[1]:
        raise UsageError(f"--trigger is '{text}'; give an MJD, or a time as 2019-08-14T21:10:39")
    return mjd


def read_galaxies(
    path: str, mag_column: str | None, distance_column: str | None, redshift_column: str | None
) -> tuple[Table, str]:
    """Return the galaxies at `path`, and a description of the columns that were used.

    The table has name, ra, dec, mag (r band), and distance and distance_err in Mpc, which come
    from the redshift where the catalog has no distance. A column of None is found by its name.
    """
    catalog = _read_sky_catalog(path)
    if not (distance_column or redshift_column):
        distance_column = find_column(catalog, _DISTANCE_COLUMNS)
        # Next to a column i, z is a magnitude.
        redshift_column = find_column(catalog, _REDSHIFT_COLUMNS[: -1 if "i" in catalog else None])
    distance, distance_error = _get_measurements(catalog, distance_column)
    redshift, redshift_error = _get_measurements(catalog, redshift_column)
    if (median := _compute_median(redshift)) > _MAX_MEDIAN_REDSHIFT:
        raise InputError(
            f"{path}: the median of '{redshift_column}' is {median:.4g}, not a redshift; give "
            "--redshift-column or --distance-column"
        )
    redshift_distance = convert_redshifts(redshift)
    ratio = _compute_median(distance / redshift_distance)
    if max(ratio, 1 / ratio) > _MAX_DISTANCE_RATIO:
        raise InputError(
            f"{path}: '{distance_column}' is {ratio:.3g} times the distance in Mpc from "
            f"'{redshift_column}'; give --redshift-column or --distance-column"
        )
    error_from_redshift = convert_redshifts(redshift + redshift_error) - redshift_distance
    magnitude, mag_columns = _get_magnitudes(catalog, mag_column)
    columns = {
        "mag": magnitude,
        "distance": np.where(distance > 0, distance, redshift_distance),
        "distance_err": np.where(distance > 0, distance_error, error_from_redshift),
    }
    names = {
        "magnitudes": ", ".join(mag_columns),
        "Mpc": distance_column,
        "redshifts": redshift_column,
    }
    description = "; ".join(f"{role}: {name or 'none'}" for role, name in names.items())
    return _select_sources(catalog, columns), description


def read_vetoes(path: str) -> Table:
    """Return name, ra and dec at `path`; for asteroids also mjd, the rates and position_error."""
    catalog = _read_sky_catalog(path)
    columns = {}
    if find_column(catalog, ("ra_rate",)):
        for name in ("mjd", "ra_rate", "dec_rate"):
            values = get_catalog_numbers(catalog, find_column(catalog, (name,)) or name)
            columns[name] = Table({name: values}, catalog.name).get_required(name)
        check_times(columns["mjd"], catalog.name)
        errors = _get_measurements(catalog, find_column(catalog, ("position_error", "posunc")))[0]
        columns["position_error"] = np.nan_to_num(errors)
    return _select_sources(catalog, columns)


def _read_sky_catalog(path: str) -> Table:
    catalog = read_catalog(path)
    if "ra" not in catalog:
        raise InputError(f"{catalog.name}: has only pixel positions; ra and dec are required")
    return catalog


def _select_sources(catalog: Table, columns: dict[str, Array]) -> Table:
    """Return name, ra, dec and `columns` for the rows of `catalog` that have a position."""
    columns = {
        "name": get_source_names(catalog),
        "ra": catalog["ra"],
        "dec": catalog["dec"],
    } | columns
    has_position = np.isfinite(catalog["ra"] + catalog["dec"])
    sources = Table(columns, catalog.name)
    if has_position.all():
        return sources
    message = f"{catalog.name}: {np.sum(~has_position)} row(s) without a position are ignored"
    warnings.warn(message, DiaWarning, stacklevel=1)
    return sources.take(has_position)


def _get_measurements(catalog: Table, column: str | None) -> tuple[Array, Array]:
    """Return the positive values of `column` and those of its error column; NaN elsewhere."""
    stem = normalize_column_name(column or "")
    error_names = f"e_{stem}", f"{stem}_err", f"{stem}_error", f"{stem}_unc"
    arrays = (
        get_catalog_numbers(catalog, name) if name else np.full(len(catalog), np.nan)
        for name in (column, column and find_column(catalog, error_names))
    )
    values, errors = (np.where(array > 0, array, np.nan) for array in arrays)
    return values, errors


def _get_magnitudes(catalog: Table, column: str | None) -> tuple[Array, list[str]]:
    """Return approximate r magnitudes from the first band that has one, and the columns used."""
    # Letter case distinguishes only r from R, i from I and g from G.
    colors = {
        name: color
        for band, color in _GALAXY_COLORS.items()
        for name in catalog.columns
        if re.fullmatch(_MAGNITUDE_PATTERN.format(band if band in "rRig" else f"(?i:{band})"), name)
    }
    if generic_column := find_column(catalog, ("mag", "magnitude")):
        colors[generic_column] = 0
    if column:
        colors = {column: colors.get(column, 0)}
    magnitude, used_columns = np.full(len(catalog), np.nan), []
    for name, color in colors.items():
        values = get_catalog_numbers(catalog, name)
        # This also excludes absolute magnitudes, such as VizieR's BMAG.
        is_used = np.isnan(magnitude) & (values > 0) & (values < 30)
        magnitude[is_used] = values[is_used] + color
        used_columns += [name] * bool(is_used.any())
    return magnitude, used_columns


def _compute_median(values: Array) -> float:
    finite_values = values[np.isfinite(values)]
    return float(np.median(finite_values)) if len(finite_values) else np.nan
