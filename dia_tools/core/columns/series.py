"""Columns that dia-series writes, in addition to those shared with candidates and groups."""

from dia_tools.core.columns.column import Column

TITLE = "Series"
_FLUX = "reference's"
_LIGHT_CURVES = (
    Column(
        "flux_err_ref", "new frame's", ".6g", "The part of flux_err that is common to all epochs"
    ),
    Column("min_snr", "σ", ".3g", "The threshold: the least snr that has a magnitude"),
    Column("n_binned", "", "d", "Number of epochs averaged in this row, with --bin"),
    Column("bjd_tdb", "d", ".6f", "Barycentric Julian date of mid-exposure, TDB"),
    Column("total_flux", _FLUX, ".6g", "reference_flux + flux"),
    Column("total_mag", "mag", ".4f", "Magnitude of total_flux, if it reaches the threshold"),
    Column("total_mag_err", "mag", ".4f", "1σ error of total_mag, without reference_flux_err"),
)
_OBJECTS = (
    Column("object_name", "", "s", "The catalog's name for a given position"),
    Column("object_origin", "", "s", "Why it is measured: target, detection, coadd or star"),
    Column("position_err", "px", ".3f", "1σ error of x and of y; empty for a given position"),
    Column("n_measured", "", "d", "Number of epochs with a flux"),
    Column("coadd_snr", "σ", ".2f", "Significance in the co-added differences, if found there"),
    Column("first_mjd", "d", ".6f", "First detection: the first flux above the threshold"),
    Column("first_mag", "mag", ".4f", "Its magnitude"),
    Column("first_mag_err", "mag", ".4f", "1σ error of first_mag"),
    Column("first_filter", "", "s", "Its filter"),
    Column("last_mjd", "d", ".6f", "Last detection"),
    Column("limit_mjd", "d", ".6f", "Last non-detection before first_mjd"),
    Column("limit_mag", "mag", ".3f", "Its limiting magnitude"),
    Column("limit_filter", "", "s", "Its filter"),
    Column("mag_rate", "mag/d", ".4g", "Slope of the difference magnitude; positive if fading"),
    Column("mag_rate_err", "mag/d", ".3g", "1σ error of mag_rate"),
    Column("chi2", "", ".4g", "χ² per degree of freedom against a constant flux in each filter"),
    Column("chi2_trimmed", "", ".4g", "chi2 without the most deviant 5% of the epochs"),
    Column("best_period", "d", ".8g", "Best Lomb–Scargle period; empty unless chi2 is significant"),
    Column("period_fap", "", ".3g", "False-alarm probability of best_period, for white noise"),
    Column("reference_flux", _FLUX, ".6g", "PSF flux in the reference at this position"),
    Column("reference_flux_err", _FLUX, ".6g", "1σ error of reference_flux"),
    Column("reference_mag", "mag", ".4f", "Its magnitude, if it reaches the threshold"),
)
_CANDIDATES = (
    Column("ref_x", "px", ".3f", "Position on the reference's grid", is_position=True),
    Column("ref_y", "px", ".3f", "Position on the reference's grid", is_position=True),
)
_EPOCHS = (
    Column("frame_file", "", "s", "The frame, as given"),
    Column("seeing_fwhm", "px", ".2f", "FWHM of the frame's stars, in its own pixels"),
    Column("flux_limit", _FLUX, ".6g", "Flux of a 5σ source on median sky"),
    Column("covered_fraction", "", ".3f", "Fraction of the reference that the frame covers"),
    Column("footprint", "", "s", "The frame's corners on the reference's grid: x y x y ..."),
    Column("flux_scale", "", ".5g", "Frame units per reference unit"),
    Column("flux_scale_err", "", ".3g", "Relative 1σ error of that scale at one position"),
    Column("error_scale", "", ".3f", "Measured over predicted scatter at blank positions"),
    Column("n_candidates", "", "d", "Number of candidates, accepted or not"),
    Column("frame_warning", "", "s", "Warnings about the frame"),
    Column("failure_cause", "", "s", "Why the frame failed; empty if it was measured"),
)
COLUMNS = (*_LIGHT_CURVES, *_OBJECTS, *_CANDIDATES, *_EPOCHS)
