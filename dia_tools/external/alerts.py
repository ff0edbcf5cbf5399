"""Reading of ZTF and Rubin alert packets, which are Avro records with three FITS cutouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits

from dia_tools.core.difference import Difference
from dia_tools.core.errors import DiaError, InputError, UsageError
from dia_tools.core.frame import Frame
from dia_tools.core.table import Table
from dia_tools.detect import detect
from dia_tools.external.convert import ExternalDifference
from dia_tools.external.files import read_external_frame
from dia_tools.io.streams import describe_path, open_input, open_temporary_file
from dia_tools.io.times import read_mid_exposure

_CONTAINER_MAGIC = b"Obj\x01"
_WIRE_HEADER_SIZE = 5  # bytes before a schemaless packet: a zero and the id of its schema
_CUTOUT_FIELDS = "cutoutDifference", "cutoutScience", "cutoutTemplate"
_ZTF_FILTERS = {1: "g", 2: "r", 3: "i"}
_ZTF_RADIUS = 31  # pixels from the source to the edge of a cutout
_ZTF_EXPOSURE = 30.0  # seconds, in schemas without `exptime`
_MJD_OFFSET = 2400000.5
_MATCH_RADIUS = 3.0  # pixels


@dataclass(frozen=True)
class Alert:
    """The cutouts of an alert, whose image_id is the alert's id, and its source."""

    external: ExternalDifference
    x: float
    y: float
    ra: float
    dec: float


def is_packet_file(path: str) -> bool:
    """Return whether `path` is a regular file that begins like an Avro container or packet."""
    if not Path(path).is_file():
        return False
    with open_input(path) as stream:
        return stream.read(4).startswith((_CONTAINER_MAGIC, b"\0"))


def read_schema(path: str) -> Any:
    """Return the Avro schema at `path`; the types that it names are in the same directory."""
    fastavro = _load_fastavro()
    try:
        return fastavro.schema.load_schema(path)
    except Exception as error:  # fastavro and json raise many exception types
        raise InputError(f"{path}: not a readable Avro schema ({str(error)[:150]})") from error


def read_records(path: str, schema: Any = None) -> Iterator[dict[str, Any]]:
    """Yield the records of the Avro container at `path`, or its packets encoded with `schema`."""
    fastavro, name = _load_fastavro(), describe_path(path)
    with open_input(path) as stream:
        peek_byte = stream.peek  # type: ignore[attr-defined]
        is_container = peek_byte(1)[:1] != b"\0"
        if not is_container and schema is None:
            raise UsageError(f"{name}: is a packet without a schema; give its .avsc as --schema")
        try:
            if is_container:
                yield from fastavro.reader(stream)
            while peek_byte(1):
                if stream.read(_WIRE_HEADER_SIZE)[0] != 0:
                    raise ValueError("bytes remain after a packet")
                yield fastavro.schemaless_reader(stream, schema)
        except Exception as error:  # fastavro raises many exception types
            cause = "damaged, or not Avro" if is_container else "damaged, or of another schema"
            raise InputError(f"{name}: {cause} ({str(error)[:150]})") from error


def decode_alert(record: Any, path: str) -> Alert:
    """Return the alert in the ZTF or Rubin `record`, which was read from `path`."""
    try:
        if "diaSource" in record:
            return _decode_rubin_alert(record, describe_path(path))
        return _decode_ztf_alert(record, describe_path(path))
    except (KeyError, TypeError, ValueError) as error:
        message = f"not a ZTF or Rubin alert ({type(error).__name__}: {str(error)[:100]})"
        raise InputError(f"{describe_path(path)}: {message}") from error


def detect_alert_source(alert: Alert, difference: Difference) -> Table:
    """Return the candidate of `difference` nearest the source of `alert`, if one is near."""
    candidates = detect(difference)
    distance = np.hypot(candidates["x"] - alert.x, candidates["y"] - alert.y)
    nearest = np.argsort(distance, kind="stable")[:1]
    table = candidates.take(nearest[distance[nearest] <= _MATCH_RADIUS])
    if difference.meta.wcs is not None:
        return table
    coordinates = {"ra": alert.ra, "dec": alert.dec}
    return table.with_columns({key: np.full(len(table), v) for key, v in coordinates.items()})


def _load_fastavro() -> Any:
    try:
        import fastavro
    except ImportError as error:
        raise DiaError("alert packets require fastavro: pip install 'dia-tools[alerts]'") from error
    return fastavro


def _decode_ztf_alert(record: Any, file_name: str) -> Alert:
    source = record["candidate"]
    exposure = source.get("exptime") or _ZTF_EXPOSURE
    zero_point = source.get("magzpsci")
    external = _decode_cutouts(
        [record[key] and record[key]["stampData"] for key in _CUTOUT_FIELDS],
        file_name,
        int(record["candid"]),
        mjd=source["jd"] - _MJD_OFFSET + exposure / 2 / 86400,
        exposure=exposure,
        filter=_ZTF_FILTERS.get(source["fid"], ""),
        zero_point=zero_point if zero_point and zero_point > 0 else None,  # -999 if unknown
    )
    difference = external.difference
    if source["isdiffpos"] in ("f", "0"):  # the cutout is reference minus science
        difference = replace(difference, pixels=-difference.pixels)
    fwhm = source.get("fwhm") or 0
    # A cutout at the edge of a detector is truncated on that side.
    y, x = (
        length - 1 - _ZTF_RADIUS if (source.get(key) or math.inf) <= _ZTF_RADIUS else _ZTF_RADIUS
        for key, length in zip(("ypos", "xpos"), difference.pixels.shape, strict=True)
    )
    external = replace(external, difference=difference, fwhm=fwhm if fwhm > 0 else None)
    return Alert(external, x, y, float(source["ra"]), float(source["dec"]))


def _decode_rubin_alert(record: Any, file_name: str) -> Alert:
    source = record["diaSource"]
    time_cards = fits.Header({"MJD-AVG": source["midpointMjdTai"], "TIMESYS": "TAI"})
    external = _decode_cutouts(
        [record[key] for key in _CUTOUT_FIELDS],
        file_name,
        int(source["diaSourceId"]),
        mjd=read_mid_exposure(time_cards, None),
        filter=source.get("band") or "",
    )
    ra, dec, difference = float(source["ra"]), float(source["dec"]), external.difference
    y, x = np.subtract(difference.pixels.shape, 1) / 2
    if difference.meta.wcs is not None:
        (x,), (y,) = difference.meta.wcs.to_pixels(np.array([ra]), np.array([dec]))
    return Alert(external, x, y, ra, dec)


def _decode_cutouts(
    contents: list[bytes | None], file_name: str, alert_id: int, **metadata: Any
) -> ExternalDifference:
    """Return the difference, science and template cutouts in `contents`, with `metadata`."""
    name = f"{file_name}, alert {alert_id}"

    def decode_cutout(content: bytes) -> Frame:
        with open_temporary_file() as file:
            file.write(content)
            file.seek(0)
            path = f"/dev/fd/{file.fileno()}"
            try:
                frame = read_external_frame(path)
            except InputError as error:
                raise InputError(str(error).replace(path, name)) from error
        return replace(frame, meta=replace(frame.meta, name=name))

    difference, new, ref = (decode_cutout(content) if content else None for content in contents)
    if difference is None:
        raise InputError(f"{name}: has no difference cutout")
    difference, new = (
        frame and replace(frame, meta=replace(frame.meta, image_id=str(alert_id), **metadata))
        for frame in (difference, new)
    )
    assert difference is not None
    ref = ref and replace(ref, meta=replace(ref.meta, image_id=f"{alert_id}-template"))
    return ExternalDifference(difference, new, ref)
