"""What instruments and pipelines mean by their masks and keywords, as one table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from astropy.io import fits

from dia_tools.core.mask import BAD, COSMIC, NO_DATA, SATURATED
from dia_tools.io.fits_reader import get_card_value


@dataclass(frozen=True)
class Convention:
    """One row of `CONVENTIONS`. For each field, the first matching row that sets it applies."""

    source: str
    # Keyword, which may contain `*`, to a regular expression for its value. All must match.
    cards: Mapping[str, str]
    # The next three map the instrument's mask to the bits of `core.mask`.
    mask_bits: Mapping[int | str, int] = field(default_factory=dict)  # or a keyword that holds bits
    mask_planes: Mapping[str, int] = field(default_factory=dict)  # by the names in the header
    mask_codes: Mapping[int, int] = field(default_factory=dict)  # unlisted nonzero codes are BAD
    exposure_unit: str = ""  # of EXPOSURE, if its comment names none
    zero_point_offset: float = 0  # added to MAGZERO
    filter_keyword: str = ""
    midpoint_terms: Mapping[str, float] = field(default_factory=dict)  # JD = Σ weight × keyword


_RUBIN_PLANES = {"BAD": BAD, "NO_DATA": NO_DATA}
_SPHEREX_PLANES = {"TRANSIENT": COSMIC, "OVERFLOW": SATURATED} | dict.fromkeys(
    ("SUR_ERROR", "NONFUNC", "MISSING_DATA", "HOT", "COLD", "NONLINEAR", "PERSIST"), BAD
)
_ZTF_BITS: dict[int | str, int] = {0b1_0111_1111_1101: BAD, 256: SATURATED}

CONVENTIONS = (
    Convention(
        "Rubin and HSC: the mask planes of lsst/afw",
        {"MP_BAD": r"\d+"},
        mask_planes=_RUBIN_PLANES | {"UNMASKEDNAN": BAD, "CR": COSMIC, "SAT": SATURATED},
    ),
    Convention(
        "Rubin: lsst/images, get_legacy_visit_image_mask_planes",
        {"MSKN*": "BAD|NO_DATA"},
        mask_planes=_RUBIN_PLANES
        | {"UNMASKED_NAN": BAD, "COSMIC_RAY": COSMIC, "SATURATED": SATURATED},
    ),
    Convention(
        "SPHEREx: the legend of FLAGS; SOURCE marks known sources, and FULLSAMPLE is advisory",
        {"MSKN*": "NONFUNC"},
        mask_planes=_SPHEREX_PLANES,
    ),
    Convention(
        "SPHEREx until its third quick release",
        {"MP_NONFUNC": r"\d+"},
        mask_planes=_SPHEREX_PLANES,
    ),
    Convention(
        "JWST: DQ bit 0 is DO_NOT_USE (the pipeline's table, as explaintheDQ prints it)",
        {"TELESCOP": "JWST"},
        mask_bits={1: BAD},
    ),
    Convention(
        "JWST NIRISS and NIRCam: the pupil wheel holds filters too (JWST User Documentation)",
        {"PUPIL": r"F\d{3}[WMN]"},
        filter_keyword="PUPIL",
    ),
    Convention(
        "HST: the 'serious' flags, in the SCI header (as ACS and STIS files have them)",
        {"SDQFLAGS": r"\d+"},
        mask_bits={"SDQFLAGS": BAD, 256: SATURATED},
    ),
    Convention(
        "ZTF: bits 1 and 11 mark sources (the legend in its masks' headers)",
        {"INSTRUME": "ZTF.*"},
        mask_bits=_ZTF_BITS,
    ),
    Convention(
        "PTF: bit 1 marks sources (legacypipe, ptf.py)",
        {"INSTRUME": "PTF.*"},
        mask_bits={~0b10: BAD, 256: SATURATED},
    ),
    Convention(
        "PTF or ZTF without INSTRUME: the legend's keywords, which both use",
        {"BIT01": "1", "BIT15": "15", "INFOBITS": r"\d+"},
        mask_bits=_ZTF_BITS,
    ),
    Convention(
        "DES: 32 marks bright stars, and bits from 2048 are advisory (DESDM's BADPIX_*)",
        {"DES_EXT": "MASK"},
        mask_bits={0b111_1101_1111: BAD, 2: SATURATED},
    ),
    Convention(
        "Mosaic3 and 90Prime: legacypipe, mosaic.py and bok.py; pixels are in counts/s (BUNIT)",
        {"INSTRUME": "Mosaic3|90Prime", "PROCTYPE": "InstCal"},
        mask_codes={3: SATURATED, 5: COSMIC, 7: 0, 8: 0},
    ),
    Convention(
        "Mosaic3 and 90Prime: in 14 exposures of 50 to 150 s, legacypipe's CCD tables are 4.92 to "
        "5.14 above MAGZERO. The first Mosaic3 reductions have a MAGZERO of 26, which is correct",
        {"INSTRUME": "Mosaic3|90Prime", "MAGZERO": r"(1\d|2[0-2])(\.\d*)?"},
        zero_point_offset=5,
    ),
    Convention(
        "NOIRLab pipeline from 3.5: code 7 is a change between exposures (legacypipe, cpimage.py)",
        {"PROCTYPE": "InstCal", "PLVER": r"\D*(3\.([5-9]|\d\d)|[4-9]|\d\d).*"},
        mask_codes={3: SATURATED, 5: COSMIC, 7: 0},
    ),
    Convention(
        "LCO: BANZAI, bpm.py and cosmic.py",
        {"ORIGIN": "LCOGT", "RLEVEL": r"\d+"},
        mask_bits={-1: BAD, 2: SATURATED, 8: COSMIC},
    ),
    Convention("DSS: the comments of STScI's headers", {"PLTRAH": ".+"}, exposure_unit="min"),
    Convention(
        "TESS: TSTART and TSTOP are barycentric (astrocut writes BARYCORR as their TIMECORR)",
        {"TELESCOP": "TESS"},
        exposure_unit="d",
        midpoint_terms={"BJDREFI": 1, "TSTART": 0.5, "TSTOP": 0.5, "BARYCORR": -1},
    ),
)


def find_convention(headers: list[fits.Header], *fields: str) -> Convention:
    """Return the first row that sets one of `fields` and matches `headers`, else an empty row."""
    return next(
        (
            row
            for row in CONVENTIONS
            if any(getattr(row, name) for name in fields)
            and all(_has_card(headers, *card) for card in row.cards.items())
        ),
        Convention("unknown", {}),
    )


def find_values(headers: list[fits.Header], pattern: str) -> dict[str, Any]:
    """Return the cards whose keywords match `pattern`; earlier `headers` take precedence."""
    return {
        keyword: get_card_value(header, keyword)
        for header in reversed(headers)
        for keyword in (header[pattern] if "*" in pattern else [pattern])
        if keyword in header
    }


def _has_card(headers: list[fits.Header], keyword: str, value_pattern: str) -> bool:
    values = find_values(headers, keyword).values()
    return any(re.fullmatch(value_pattern, str(value).strip(), re.IGNORECASE) for value in values)
