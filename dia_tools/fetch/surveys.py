"""The catalogs and image surveys that can be fetched. This module must not import numpy."""

from typing import NamedTuple


class Catalog(NamedTuple):
    """A VizieR table."""

    identifier: str
    requested_columns: str  # separated by spaces; ** is all of them
    name_column: str
    columns: str  # copied to the output; NEW=OLD renames one
    bands: str = ""
    limit_column: str = ""  # the magnitude that --mag-limit applies to
    epoch: float | None = None  # of the positions, in Julian years, if it has proper motions
    coverage: str = "all sky"


class ImageSurvey(NamedTuple):
    """A HiPS survey. Its identifier is complete, because hips2fits resolves others at random."""

    identifier: str  # without the band
    bands: str
    asinh_bands: str  # those that are stored as asinh of the flux
    coverage: str


def _list_columns(pattern: str, bands: str) -> str:
    return " ".join(pattern.format(band) for band in bands)


_GAIA_COLUMNS = "Gmag BPmag RPmag Plx e_Plx pmRA pmDE"
_REFCAT_COLUMNS = f"{_list_columns('{0}mag e_{0}mag', 'griz')} pmRA pmDE"
_PS1_COLUMNS = _list_columns("{0}mag e_{0}mag", "grizy")
_VSX_COLUMNS = "Type max min Period"

# The default is the first catalog that has the frame's band, or else Gaia.
STAR_CATALOGS = {
    "refcat2": Catalog(
        "J/ApJ/867/105/refcat2",
        f"RA_ICRS DE_ICRS {_REFCAT_COLUMNS}",
        "",
        _REFCAT_COLUMNS,
        bands="griz",
        limit_column="rmag",
        epoch=2015.5,
    ),
    "gaia-synthetic": Catalog(
        "I/360/syntphot",
        "**",
        "Source",
        _list_columns("{0}mag", "UBVRIugriz"),
        bands="UBVRIugriz",
        limit_column="Vmag",
    ),
    "gaia": Catalog(
        "I/355/gaiadr3",
        f"Source RA_ICRS DE_ICRS {_GAIA_COLUMNS}",
        "Source",
        _GAIA_COLUMNS,
        bands="G",
        limit_column="Gmag",
        epoch=2016.0,
    ),
    "ps1": Catalog(
        "II/349/ps1",
        f"objID RAJ2000 DEJ2000 {_PS1_COLUMNS} iKmag",
        "objID",
        f"{_PS1_COLUMNS} i_kron=iKmag",
        bands="grizy",
        limit_column="rmag",
        coverage="north of declination -30",
    ),
    "skymapper": Catalog(
        "II/379/smssdr4",
        f"_RAJ2000 _DEJ2000 {_list_columns('{0}PSF e_{0}PSF', 'uvgriz')}",
        "",
        _list_columns("{0}mag={0}PSF e_{0}mag=e_{0}PSF", "uvgriz"),
        bands="uvgriz",
        limit_column="rPSF",
        coverage="the southern sky",
    ),
}
VARIABLES = Catalog("B/vsx/vsx", f"Name RAJ2000 DEJ2000 {_VSX_COLUMNS}", "Name", _VSX_COLUMNS)
GALAXIES = Catalog("VII/291/gladep", "**", "GLADE+", "Bmag Jmag Kmag W1mag zcmb dL e_dL")

IMAGE_SURVEYS = {
    "ps1": ImageSurvey("CDS/P/PanSTARRS/DR1", "grizy", "rizy", "north of declination -30"),
    "skymapper": ImageSurvey("CDS/P/Skymapper/DR4", "gri", "", "the southern sky"),
    "legacy": ImageSurvey("CDS/P/DESI-Legacy-Surveys/DR10", "griz", "", "high Galactic latitudes"),
    "des": ImageSurvey("CDS/P/DES-DR2", "griz", "", "5,000 square degrees in the south"),
}
