"""Cone searches in VizieR and SkyBoT."""

import io
import warnings
from dataclasses import dataclass
from typing import Any

import erfa
import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import votable
from astroquery import imcce, vizier

from dia_tools.core.errors import DataError, DiaWarning
from dia_tools.core.table import Table
from dia_tools.fetch.client import Client, ReplyError
from dia_tools.fetch.field import Field
from dia_tools.fetch.surveys import STAR_CATALOGS, Catalog
from dia_tools.group.sky import offset_positions
from dia_tools.io.catalogs import convert_catalog, get_catalog_numbers
from dia_tools.io.tables import get_texts

GEOCENTER = "500"  # MPC observatory code
_SOLAR_PARALLAX = 8.794  # arcseconds: the Earth's radius at 1 au
_MAX_SKYBOT_RADIUS = 10  # degrees; astroquery would reduce a larger one
_SKYBOT_EMPTY_MESSAGE = b"No solar system object was found"  # may have QUERY_STATUS=ERROR
_MAX_STELLAR_EXTENT = 0.05  # PSF minus Kron magnitude in i (Farrow et al. 2014)


@dataclass(frozen=True)
class Query:
    """The parameters that are common to the searches for one frame."""

    client: Client
    field: Field
    mjd: float | None
    mag_limit: float  # of stars
    max_rows: int


def select_star_catalog(band: str) -> str:
    """Return the name of the first catalog that has `band`, or else Gaia."""
    names = (name for name, catalog in STAR_CATALOGS.items() if band in set(catalog.bands))
    return next(names, "gaia")


def fetch_stars(query: Query, survey: str) -> Table:
    """Return the stars of `survey` in the field, with proper motions applied to `query.mjd`."""
    catalog, field = STAR_CATALOGS[survey], query.field
    stars = fetch_catalog(query, catalog)
    if "i_kron" in stars:
        is_extended = stars["imag"] - stars["i_kron"] > _MAX_STELLAR_EXTENT
        stars = stars.take(~is_extended)
    if not len(stars):
        raise DataError(
            f"{survey}: no stars brighter than {query.mag_limit:g} mag at {field.ra:.4f}, "
            f"{field.dec:+.4f}; the field is outside the survey ({catalog.coverage}), or the "
            "server lacks the catalog: try another --survey"
        )
    if catalog.epoch is None or query.mjd is None:
        return stars
    years = erfa.epj(erfa.DJM0, query.mjd) - catalog.epoch
    east, north = (np.nan_to_num(stars[name]) / 1000 * years for name in ("pmRA", "pmDE"))
    ra, dec = offset_positions(stars["ra"], stars["dec"], east, north)
    return stars.with_columns({"ra": ra, "dec": dec})


def fetch_catalog(query: Query, catalog: Catalog) -> Table:
    """Return name, ra, dec and the listed columns of all sources of `catalog` in the field."""
    filters = {catalog.limit_column: f"<{query.mag_limit:g}"} if catalog.limit_column else {}
    service = vizier.VizierClass(
        columns=catalog.requested_columns.split(), column_filters=filters, row_limit=query.max_rows
    )
    payload = service.query_region_async(
        SkyCoord(query.field.ra, query.field.dec, unit="deg"),
        radius=query.field.radius * units.deg,
        catalog=catalog.identifier,
        frame="icrs",
        get_query_payload=True,
    )
    url = f"https://{vizier.conf.server}/viz-bin/votable"
    sources = query.client.send_request(
        url, payload, lambda content: _parse_reply(content, catalog.identifier, query.max_rows)
    )
    names = {"name": catalog.name_column} if catalog.name_column else {}
    for item in ("ra", "dec", *catalog.columns.split()):
        names[item.partition("=")[0]] = item.rpartition("=")[2]
    return _select_columns(sources, names)


def fetch_asteroids(query: Query, observatory: str) -> Table:
    """Return the solar-system bodies in the field at `query.mjd`, from an MPC `observatory`.

    Rates are in arcseconds per hour on the sky. For the geocenter, `position_error` includes the
    largest possible parallax.
    """
    field = query.field
    if field.radius > _MAX_SKYBOT_RADIUS:
        raise DataError(
            f"the field's radius is {field.radius:.1f} degrees; SkyBoT's limit is "
            f"{_MAX_SKYBOT_RADIUS}: split the frame"
        )
    assert query.mjd is not None
    payload = imcce.SkybotClass().cone_search_async(
        (field.ra, field.dec),
        field.radius,
        query.mjd + erfa.DJM0,
        location=observatory,
        get_query_payload=True,
    )
    bodies = query.client.send_request(
        imcce.conf.skybot_server,
        payload,
        lambda content: (
            None if _SKYBOT_EMPTY_MESSAGE in content else _parse_reply(content, "SkyBoT", np.inf)
        ),
    )
    names = {"name": "name", "ra": "ra", "dec": "dec", "class": "class", "Vmag": "magV"}
    names |= {"ra_rate": "dracosdec", "dec_rate": "ddec", "position_error": "errpos"}
    table = _select_columns(bodies, names)
    error = table["position_error"]
    if bodies is not None and observatory == GEOCENTER:
        error = error + _SOLAR_PARALLAX / (get_catalog_numbers(bodies, "dgeo") * units.Mpc.to("au"))
    return table.with_columns(
        {"position_error": np.round(error, 3), "mjd": np.full(len(table), query.mjd)}
    )


def _parse_reply(content: bytes, name: str, max_rows: float) -> Table | None:
    """Return the table of the VOTable `content`, or None if it has no rows."""
    try:
        with warnings.catch_warnings(action="ignore"):
            document = votable.parse(io.BytesIO(content), verify="ignore")
            tables = [table for table in document.iter_tables() if len(table.array)]
            source = tables[0].to_table(use_names_over_ids=name != "SkyBoT") if tables else None
    except Exception as error:  # astropy raises many exception types for damaged XML
        raise ReplyError(f"not a complete VOTable ({error}): {content[:100]!r}") from None
    infos = list(document.iter_info())
    statuses = {info.value for info in infos if info.name == "QUERY_STATUS"}
    # Some servers report their own row limit, but not that the table reached it.
    limits = [int(info.value) for info in infos if info.name == "-out.max" and info.value.isdigit()]
    if "OVERFLOW" in statuses or (source and len(source) >= min([max_rows, *limits])):
        raise DataError(
            f"{name}: the reply is truncated at {len(source or ())} rows; lower --mag-limit or "
            "raise --max-rows"
        )
    errors = [info.value for info in infos if info.name == "Error"]
    if errors or "ERROR" in statuses:
        details = [*errors, *(info.content or "" for info in infos if info.value == "ERROR")]
        raise ReplyError(f"the service reports an error: {' '.join(details)}")
    return None if source is None else convert_catalog(_round_floats(source), name)


def _round_floats(source: Any) -> Any:
    """Return `source` with its float32 columns as the float64 values of their decimal text."""
    for column in list(source.itercols()):
        if column.dtype == np.float32:
            source[column.name] = np.ma.filled(column.data, np.nan).astype(str).astype(float)
            source[column.name].unit = column.unit
    return source


def _select_columns(sources: Table | None, names: dict[str, str]) -> Table:
    """Return the columns `names.values()` of `sources` under the names `names.keys()`."""
    if sources is None:
        return Table({name: np.zeros(0) for name in names})
    if missing := [name for name in names.values() if name not in sources]:
        message = f"{sources.name}: the reply has no column {', '.join(missing)}; left empty"
        warnings.warn(message, DiaWarning, stacklevel=1)
    columns = {name: sources.get(source_name) for name, source_name in names.items()}
    if names.get("name", "") in sources:
        columns["name"] = get_texts(sources, names["name"])
    return Table(columns, sources.name)
