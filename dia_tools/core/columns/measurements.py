"""The pixel measurements that dia-detect appends.

The difference is multiplied by the candidate's sign before measurement, so these fluxes are
positive for fading sources too.
"""

from dia_tools.core.columns.column import Column

TITLE = "Measurements"
FLANK_RADII = {"near": 1.3, "far": 2.2}  # FWHM
_FLUX_UNIT = "new frame's"


def _define_photometry(suffix: str, region: str) -> tuple[Column, ...]:
    return (
        Column(f"flux_{suffix}", _FLUX_UNIT, ".5g", f"Flux, times sign, {region}"),
        Column(f"fluxerr_{suffix}", _FLUX_UNIT, ".4g", f"1σ error of flux_{suffix}"),
        Column(f"mag_{suffix}", "mag", ".3f", f"Magnitude of flux_{suffix}; zp is 0 when unknown"),
        Column(f"magerr_{suffix}", "mag", ".3f", f"1σ error of mag_{suffix}"),
    )


def _define_extent(axis: str) -> tuple[Column, ...]:
    return (
        Column(f"{axis}_image", "px", ".3f", "Barycentre of the footprint", is_position=True),
        Column(f"{axis}min_image", "px", "d", "First pixel of the footprint", is_position=True),
        Column(f"{axis}max_image", "px", "d", "Last pixel of the footprint", is_position=True),
        Column(f"{axis}peak_image", "px", "d", "Highest pixel after filtering", is_position=True),
    )


def _define_frame_columns(name: str, frame: str) -> tuple[Column, ...]:
    return (
        Column(f"{name}_flux", _FLUX_UNIT, ".5g", f"PSF flux at this position in the {frame}"),
        Column(f"{name}_flux_err", _FLUX_UNIT, ".4g", f"1σ error of {name}_flux from sky noise"),
        Column(f"{name}_core_flux", _FLUX_UNIT, ".5g", f"{name}_flux, fitted within 0.6 FWHM only"),
        Column(f"{name}_core_flux_err", _FLUX_UNIT, ".4g", f"1σ error of {name}_core_flux"),
        Column(f"{name}_spike_flux", _FLUX_UNIT, ".5g", "PSF flux implied by the peak curvature"),
        Column(f"{name}_spike_flux_err", _FLUX_UNIT, ".4g", f"1σ error of {name}_spike_flux"),
        Column(
            f"{name}_stretch_flux", _FLUX_UNIT, ".4g", f"{name}_flux times the source's stretch"
        ),
        Column(f"{name}_rough_flux", _FLUX_UNIT, ".4g", "Residual of a smooth profile, as a flux"),
        Column(
            f"{name}_source_distance",
            "px",
            ".2f",
            f"Distance to a peak in the {frame}; at most 3 FWHM",
        ),
    )


def _define_flank_columns(name: str, radius: float) -> tuple[Column, ...]:
    return (
        Column(
            f"{name}_flank_flux",
            _FLUX_UNIT,
            ".4g",
            f"Maximum mean of two PSF fluxes, times sign, at opposite offsets of {radius} FWHM",
        ),
        Column(
            f"{name}_ridge_flux", _FLUX_UNIT, ".4g", "Maximum over those pairs of the lower flux"
        ),
        Column(f"{name}_valley_flux", _FLUX_UNIT, ".4g", "Minimum mean of those pairs"),
    )


SEXTRACTOR = (
    *_define_photometry("iso", "in the footprint: the pixels above threshold. Empty without one"),
    *_define_photometry("aper", "in a circle of diameter 2 FWHM"),
    *_define_photometry("auto", "in the Kron ellipse"),
    Column("background", _FLUX_UNIT, ".4g", "Median of the difference around the candidate"),
    Column(
        "threshold", _FLUX_UNIT, ".4g", "The footprint's isophote: 2σ of the filtered difference"
    ),
    Column("flux_max", _FLUX_UNIT, ".5g", "The footprint's highest pixel value"),
    Column("mu_max", "mag/arcsec²", ".3f", "flux_max as a surface brightness; per px² if no WCS"),
    Column("mu_threshold", "mag/arcsec²", ".3f", "threshold as a surface brightness"),
    Column(
        "object_flags", "", "d", "2 deblended, 8 truncated by the stamp, 16 Kron ellipse truncated"
    ),
    Column("elongation", "", ".3f", "a_image / b_image"),
    Column("ellipticity", "", ".3f", "1 - b_image / a_image"),
    Column(
        "class_star", "", ".3f", "1 for the PSF's width, 0 far from it; not SExtractor's network"
    ),
    Column("snr_win", "σ", ".2f", "S/N in a Gaussian window as wide as the half-light circle"),
    Column("isoarea_image", "px²", "d", "Pixels of the footprint above threshold, unfiltered"),
    *_define_extent("x"),
    *_define_extent("y"),
    *(Column(f"{n}_image", "px²", ".4g", "Second moment, filtered") for n in ("x2", "y2", "xy")),
    *(Column(f"{n}_image", "1/px²", ".4g", "Ellipse coefficient") for n in ("cxx", "cyy", "cxy")),
    Column("a_image", "px", ".3f", "RMS extent along the major axis"),
    Column("b_image", "px", ".3f", "RMS extent along the minor axis"),
    Column("theta_image", "deg", ".1f", "Angle of the major axis from +x towards +y"),
    Column("fwhm_image", "px", ".2f", "FWHM of a Gaussian fitted to the footprint's core"),
)
FRAME = (
    Column("diff_fwhm", "px", ".3f", "FWHM of the difference's PSF"),
    Column("new_fwhm", "px", ".3f", "Seeing of the new frame"),
    Column("ref_fwhm", "px", ".3f", "Seeing of the reference"),
    Column("new_sky", _FLUX_UNIT, ".5g", "Sky level of the new frame"),
    Column("ref_sky", "reference's", ".5g", "Sky level of the reference"),
    Column("pixel_scale", "arcsec", ".4g", "Pixel size; empty without a WCS"),
    Column("exposure", "s", ".6g", "Exposure time of the new frame"),
    Column("star_chi2", "", ".3g", "Median χ² per pixel of the difference on constant stars"),
)
SURVEY = (
    Column("local_flux", _FLUX_UNIT, ".5g", "PSF flux, times sign, fitted with a local background"),
    Column("local_flux_err", _FLUX_UNIT, ".4g", "1σ error of local_flux from photon noise alone"),
    Column("psf_chi2", "", ".4g", "χ² per degree of freedom of that fit, within 1.5 FWHM"),
    Column(
        "psf_misfit", "", ".3f", "Residual of that fit in excess of noise, relative to the model"
    ),
    Column("psf_growth", "", ".3f", "Fractional width excess over the PSF; negative is sharper"),
    Column("psf_stretch", "", ".3f", "Fractional elongation relative to the PSF"),
    Column("worst_pixel", "σ", ".2f", "Largest residual of the PSF fit"),
    Column("pixel_scatter", "σ", ".3f", "Robust scatter of the pixels beyond 1.5 FWHM"),
    Column("opposite_share", "", ".3f", "Fraction of 2σ pixels within 1.5 FWHM of opposite sign"),
    Column("dipole_snr", "σ", ".2f", "Strongest score of opposite sign within 2.5 FWHM"),
    Column("dipole_flux", _FLUX_UNIT, ".5g", "Flux of that lobe in a fit of two point sources"),
    Column("dipole_length", "px", ".2f", "Distance to that lobe"),
    Column("dipole_chi2", "", ".4g", "χ² per degree of freedom of that fit"),
    *_define_frame_columns("new", "new frame"),
    *_define_frame_columns("ref", "reference"),
    Column("own_growth", "", ".3f", "psf_growth in the brighter frame, relative to its stars"),
    Column("own_growth_err", "", ".3g", "1σ error of own_growth from sky noise"),
    Column("own_stretch", "", ".3f", "psf_stretch in the brighter frame"),
    Column("own_chi2", "", ".4g", "χ² per degree of freedom of that fit"),
    Column(
        "scene_flux", _FLUX_UNIT, ".5g", "PSF flux with the fainter frame's shift and blur free"
    ),
    Column("scene_flux_err", _FLUX_UNIT, ".4g", "1σ error of scene_flux"),
    Column("scene_shift", "px", ".3f", "Shift of the fainter frame in that fit"),
    Column("scene_chi2", "", ".4g", "χ² per degree of freedom of that fit"),
    Column(
        "masked_core", "", ".3f", "Fraction of pixels within 0.75 FWHM masked, except as COSMIC"
    ),
    Column("cosmic_core", "", ".3f", "Fraction of pixels within 0.75 FWHM masked as COSMIC"),
    Column("masked_near", "", ".3f", "Fraction of pixels within 3 FWHM with any mask bit"),
    Column(
        "saturation_distance", "px", ".1f", "Distance to saturation or bleeding; at most 10 FWHM"
    ),
    Column("edge_distance", "px", ".1f", "Distance to the edge of the data; at most 10 FWHM"),
    Column("cosmic_distance", "px", ".1f", "Distance to a COSMIC pixel; at most 10 FWHM"),
    Column("bad_distance", "px", ".1f", "Distance to a BAD pixel; at most 10 FWHM"),
    *(
        column
        for name, radius in FLANK_RADII.items()
        for column in _define_flank_columns(name, radius)
    ),
    Column("neighbours", "", "d", "Other candidates of at least 5σ within 10 FWHM"),
    Column("ring_score", "σ", ".2f", "Median of sign × score on a circle of radius 1.5 FWHM"),
    Column("ring_peak", "σ", ".2f", "Maximum of sign × score on that circle"),
    Column("ray_score", "σ", ".2f", "Maximum median of sign × score on a ray, 2 to 6 FWHM"),
    Column("ridge_score", "σ", ".2f", "ray_score for the lower of two opposite rays"),
    Column("field_score", "σ", ".2f", "Median of sign × score from 3 to 6 FWHM"),
    Column("field_scatter", "σ", ".2f", "Robust RMS of the score from 3 to 6 FWHM"),
    Column("fitted_stars", "", "d", "Number of sources used to match the two frames"),
    Column("chain_score", "σ", ".2f", "Maximum over opposite offsets of the lower sign × score"),
)
COLUMNS = (*SEXTRACTOR, *FRAME, *SURVEY)
