"""The leading columns of a candidate table."""

from dia_tools.core.columns.column import Column

TITLE = "Candidates"
COLUMNS = (
    Column("image_id", "", "s", "The new frame: its file's stem and a hash of its pixels"),
    Column("id", "", "d", "Number of the candidate in its difference, most significant first"),
    Column("x", "px", ".3f", "Position on the new frame's grid", is_position=True),
    Column("y", "px", ".3f", "Position on the new frame's grid", is_position=True),
    Column("ra", "deg", ".7f", "ICRS right ascension; empty without a WCS"),
    Column("dec", "deg", ".7f", "ICRS declination; empty without a WCS"),
    Column("mjd", "d", ".6f", "Mid-exposure of the new frame, UTC"),
    Column("filter", "", "s", "The new frame's filter, as given in its header"),
    Column("sign", "", "d", "1 if brighter in the new frame, -1 if fainter"),
    Column("flux", "new frame's", ".6g", "Total PSF flux, new minus reference"),
    Column("flux_err", "new frame's", ".6g", "1σ error of flux"),
    Column("snr", "σ", ".2f", "flux / flux_err"),
    Column("mag", "mag", ".4f", "zp - 2.5 log10 of the absolute flux; empty without a zero point"),
    Column("mag_err", "mag", ".4f", "1σ error of mag"),
    Column("mag_limit", "mag", ".3f", "Magnitude of a 5σ source on the sky around this position"),
    Column("zp", "mag", ".4f", "Magnitude of unit flux"),
    Column("flags", "", "d", "Mask bits set within one FWHM; 0 is clean"),
    Column("ref_id", "", "s", "The reference frame, named like image_id"),
    Column("method", "", "s", "The subtraction method"),
    Column("zp_err", "mag", ".4f", "1σ error of zp at this position; not included in mag_err"),
)
