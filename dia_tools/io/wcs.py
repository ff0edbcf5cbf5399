"""World coordinates from FITS headers."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from dia_tools.core.arrays import Array
from dia_tools.core.frame import Wcs
from dia_tools.core.wcs import TanWcs
from dia_tools.io.fits_reader import warn

WCS_KEYWORD = re.compile(
    r"(CTYPE|CUNIT|CRVAL|CRPIX|CDELT|CROTA)[12]|(PC|CD|PV)\d+(_\d+)?|[AB]P?_(ORDER|\d+_\d+)"
    r"|RADESYS|EQUINOX|L(ON|AT)POLE|PLT(RA|DEC|SCALE).*|(AMD[XY]|PPO|CNPIX)\d+|[XY]PIXELSZ"
)
_CD_KEYWORDS = "CD1_1", "CD1_2", "CD2_1", "CD2_2"
_SIP_KEYWORD = re.compile(r"[AB]_(\d)_(\d)")
_NOT_PLAIN_TAN = re.compile(r"PC\d.*|PV\d.*|PLTRAH")
_INVERSION_TOLERANCE = 0.1  # pixels


def read_wcs(header: fits.Header, name: str) -> Wcs | None:
    """Return the celestial WCS of `header`, if it declares one and gives a pixel scale."""
    cards = {key: header[key] for key in header if WCS_KEYWORD.fullmatch(key)}
    is_celestial = str(cards.get("CTYPE1")).startswith(("RA--", "DEC-", "GLON", "GLAT"))
    has_scale = any(key in cards for key in ("CD1_1", "CD1_2", "CDELT1", "PC1_1", "PC1_2"))
    if not ((is_celestial and has_scale) or "PLTRAH" in cards):
        return None
    if "A_ORDER" in cards and "TPV" not in str(cards.get("CTYPE1")):
        # Some pipelines write one distortion as both SIP and PV, which wcslib rejects.
        cards = {key: value for key, value in cards.items() if not key.startswith("PV")}
    elif "PV1_1" in cards:
        cards = {key: value for key, value in cards.items() if not re.match(r"[AB]P?_", key)}
    return _parse_tan(cards) or HeaderWcs(header, cards, name)


def _parse_tan(cards: dict[str, Any]) -> TanWcs | None:
    """Return a plain TAN or TAN-SIP map, which avoids the 0.2 s import of astropy.wcs."""
    # FK5 at J2000 is within 0.03″ of the ICRS.
    is_plain = (
        [str(cards.get(f"CTYPE{axis}")).removesuffix("-SIP") for axis in (1, 2)]
        == ["RA---TAN", "DEC--TAN"]
        and cards.get("RADESYS", "ICRS") in ("ICRS", "FK5")
        and (cards.get("EQUINOX", 2000), cards.get("LONPOLE", 180)) == (2000, 180)
        and cards.get("CUNIT1", "deg") == cards.get("CUNIT2", "deg") == "deg"
        and abs(cards.get("CRVAL2", 90)) < 90
        and not any(map(_NOT_PLAIN_TAN.fullmatch, cards))
    )
    a, b, c, d = (cards.get(key, 0.0) for key in _CD_KEYWORDS)
    matches = [match for key in cards if (match := _SIP_KEYWORD.fullmatch(key))]
    is_numeric = all(isinstance(cards[match[0]], int | float) for match in matches)
    if not (is_plain and is_numeric) or a * d == b * c:
        return None
    exponents = sorted({(int(match[1]), int(match[2])) for match in matches if "A_ORDER" in cards})
    sip = [(p, q, cards.get(f"A_{p}_{q}", 0.0), cards.get(f"B_{p}_{q}", 0.0)) for p, q in exponents]
    center = cards["CRPIX1"] - 1, cards["CRPIX2"] - 1
    return TanWcs(cards["CRVAL1"], cards["CRVAL2"], center, (a, b, c, d), tuple(sip))


class HeaderWcs:
    """Any WCS that astropy supports, parsed on first use. An invalid one warns and yields NaN."""

    def __init__(self, header: fits.Header, cards: dict[str, Any], name: str) -> None:
        self._header, self._cards, self._name = header, cards, name

    def to_sky(self, x: Array, y: Array) -> tuple[Array, Array]:
        if not np.size(x) or self._wcs is None:
            return np.full(np.shape(x), np.nan), np.full(np.shape(x), np.nan)
        world = self._wcs.all_pix2world(x, y, 0)
        longitude, latitude = world[self._wcs.wcs.lng], world[self._wcs.wcs.lat]
        return _convert_coordinates(longitude % 360, latitude, self._frame, "icrs")

    def to_pixels(self, ra: Array, dec: Array) -> tuple[Array, Array]:
        """Return NaN far from the frame, where the distortion has no inverse."""
        if not np.size(ra) or self._wcs is None:
            return np.full(np.shape(ra), np.nan), np.full(np.shape(ra), np.nan)
        wcs, world = self._wcs, _convert_coordinates(ra, dec, "icrs", self._frame)
        ordered = world[wcs.wcs.lng], world[wcs.wcs.lat]
        with _ignore_warnings():
            x, y = wcs.all_world2pix(*ordered, 0, quiet=True)
            if wcs.sip is None:
                return x, y
            # `quiet` returns the last iterate of a diverging solution, which may lie on the frame.
            residual = np.subtract(wcs.pix2foc(x, y, 0), wcs.wcs_world2pix(*ordered, 0))
        is_solved = np.hypot(*residual) < _INVERSION_TOLERANCE
        return np.where(is_solved, x, np.nan), np.where(is_solved, y, np.nan)

    def to_cards(self) -> dict[str, Any]:
        return self._cards

    @cached_property
    def _wcs(self) -> Any:
        from astropy.wcs import WCS

        unused = {key for key in self._header if WCS_KEYWORD.fullmatch(key)} - self._cards.keys()
        cards = [card for card in self._header.cards if card.keyword not in unused]
        try:
            with _ignore_warnings():
                wcs = WCS(fits.Header(cards), naxis=2)
                wcs.all_pix2world(0.0, 0.0, 0)  # some errors are raised only on first use
            if not wcs.has_celestial or wcs.wcs.radesys == "GAPPT":
                raise ValueError("no fixed celestial frame")
        except Exception as error:  # wcslib's errors have many types, including MemoryError
            cause = str(error).strip().rpartition("\n")[2][:100]
            warn(f"{self._name}: its WCS is ignored ({cause})")
            return None
        return wcs

    @cached_property
    def _frame(self) -> Any:
        axes = self._wcs.wcs
        is_icrs = axes.radesys == "ICRS" or (axes.radesys, axes.equinox) == ("FK5", 2000)
        if axes.lngtyp == "RA" and is_icrs:
            return "icrs"
        from astropy.wcs.utils import wcs_to_celestial_frame

        return wcs_to_celestial_frame(self._wcs)


@contextmanager
def _ignore_warnings() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore", category=AstropyWarning):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def _convert_coordinates(
    longitude: Array, latitude: Array, source: Any, target: Any
) -> tuple[Array, Array]:
    if isinstance(source, str) and isinstance(target, str):
        return longitude, latitude
    from astropy.coordinates import SkyCoord

    position = SkyCoord(longitude, latitude, unit="deg", frame=source).transform_to(target)
    return position.spherical.lon.deg, position.spherical.lat.deg
