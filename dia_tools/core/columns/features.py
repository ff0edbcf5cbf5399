"""Columns that dia-features and dia-classify append.

Features named f_* are independent of the frames' units, the seeing and the candidate's sign. The
"bright" frame is the one in which the source is brighter; the other is the "faint" frame. The asinh
transform is linear near 0 and logarithmic for large values.
"""

from dia_tools.core.columns import measurements
from dia_tools.core.columns.column import Column

TITLE = "Features"


def _define_feature(name: str, meaning: str) -> Column:
    return Column(f"f_{name}", "", ".3f", meaning)


def _define_frame_features(frame: str) -> tuple[Column, ...]:
    return (
        _define_feature(
            f"{frame}_flux", f"asinh: star flux in the {frame} frame over the candidate's"
        ),
        _define_feature(f"{frame}_snr", f"asinh: S/N of a star in the {frame} frame"),
        _define_feature(f"{frame}_core", f"asinh: core flux over star flux in the {frame} frame"),
        _define_feature(f"{frame}_core_snr", "asinh: significance of the core flux's excess"),
        _define_feature(f"{frame}_spike", f"asinh: spike flux over star flux in the {frame} frame"),
        _define_feature(f"{frame}_spike_snr", "asinh: significance of the spike flux's excess"),
        _define_feature(f"{frame}_stretch", "asinh: 10 × stretch flux over star flux"),
        _define_feature(f"{frame}_rough", "asinh: 10 × rough flux over star flux"),
        _define_feature(f"{frame}_distance", f"Distance to a peak in the {frame} frame, in FWHM"),
    )


def _define_flank_features(name: str) -> tuple[Column, ...]:
    return (
        *(
            _define_feature(
                f"{name}_{part}", f"asinh: 10 × {name}_{part}_flux over the candidate's flux"
            )
            for part in ("flank", "ridge", "valley")
        ),
        *(
            _define_feature(
                f"{name}_{part}_snr", f"asinh: S/N of the flux above {name}_{part}_flux"
            )
            for part in ("flank", "ridge")
        ),
    )


DERIVED = (
    Column("box_width", "px", "d", "Width of the footprint"),
    Column("box_height", "px", "d", "Height of the footprint"),
    Column("box_ratio", "", ".3f", "Shorter over longer dimension of the footprint"),
    Column("peak_offset", "px", ".3f", "Distance from the footprint's barycentre to its peak"),
    Column("snr_aper", "σ", ".2f", "flux_aper / fluxerr_aper"),
)
PORTABLE = (
    _define_feature("snr", "ln of the absolute snr"),
    _define_feature("local_snr", "asinh: local_flux / local_flux_err"),
    _define_feature("local_flux", "asinh: local_flux over the candidate's flux"),
    _define_feature("chi2", "ln of psf_chi2 over the square of pixel_scatter"),
    _define_feature("misfit", "asinh: 10 × psf_misfit"),
    _define_feature("growth", "asinh: 10 × psf_growth"),
    _define_feature("growth_snr", "asinh: psf_growth times the local S/N"),
    _define_feature("stretch", "asinh: 10 × psf_stretch"),
    _define_feature("stretch_snr", "asinh: psf_stretch times the local S/N"),
    _define_feature("worst_pixel", "asinh: worst_pixel over pixel_scatter"),
    _define_feature("opposite_share", "opposite_share"),
    _define_feature("dipole_snr", "asinh: dipole_snr"),
    _define_feature("dipole_balance", "asinh: 4 × dipole_snr over the absolute snr"),
    _define_feature("dipole_flux", "asinh: 4 × dipole_flux over the candidate's flux"),
    _define_feature("dipole_length", "dipole_length in FWHM"),
    _define_feature("dipole_gain", "ln of psf_chi2 / dipole_chi2"),
    *_define_frame_features("bright"),
    *_define_frame_features("faint"),
    _define_feature("change", "asinh: bright minus faint star flux, over the candidate's flux"),
    _define_feature("scene_flux", "asinh: scene_flux over the candidate's flux"),
    _define_feature("scene_snr", "asinh: scene_flux / scene_flux_err"),
    _define_feature("scene_shift", "asinh: 100 × scene_shift in FWHM"),
    _define_feature("scene_gain", "ln of psf_chi2 / scene_chi2"),
    _define_feature("masked_core", "masked_core"),
    _define_feature("cosmic_core", "cosmic_core"),
    _define_feature("masked_near", "masked_near"),
    _define_feature("saturation", "saturation_distance in FWHM, at most 8"),
    _define_feature("edge", "edge_distance in FWHM, at most 3"),
    _define_feature("neighbours", "ln(1 + neighbours)"),
    _define_feature("ring", "asinh: 10 × ring_score over the absolute snr"),
    _define_feature("ring_peak", "asinh: 10 × ring_peak over the absolute snr"),
    _define_feature("ray", "asinh: 10 × ray_score over the absolute snr"),
    _define_feature("ridge", "asinh: 10 × ridge_score over the absolute snr"),
    _define_feature("field", "asinh: field_score"),
    _define_feature("field_scatter", "asinh: field_scatter"),
    _define_feature("contrast", "asinh: the absolute snr minus field_score, over field_scatter"),
    *_define_flank_features("near"),
    *_define_flank_features("far"),
    _define_feature("minor", "asinh: 10 × (psf_growth - psf_stretch), the minor-axis growth"),
    _define_feature("own_growth", "asinh: 10 × own_growth"),
    _define_feature("own_growth_snr", "asinh: own_growth / own_growth_err"),
    _define_feature("own_minor", "asinh: 10 × (own_growth - own_stretch)"),
    _define_feature("own_minor_snr", "asinh: (own_growth - own_stretch) / own_growth_err"),
    _define_feature("own_chi2", "ln of own_chi2"),
    _define_feature("cosmic", "cosmic_distance in FWHM, at most 3"),
    _define_feature("bad", "bad_distance in FWHM, at most 3"),
    _define_feature("doubt", "ln of flux_err / local_flux_err: the error relative to photon noise"),
)
# Constant for all candidates of one sign in a pair. A model trained on few frames would use them as
# proxies for the sign or the frame and reject fading sources, so only the bundled model uses them.
CONDITIONS = (
    Column("log_blur", "", ".3f", "ln of the difference's FWHM over the bright frame's"),
    Column("log_width_ratio", "", ".3f", "ln of the bright frame's FWHM over the faint frame's"),
    Column("log_depth_ratio", "", ".3f", "The same log ratio for a star's flux error"),
    Column("log_star_chi2", "", ".3f", "ln of star_chi2"),
    Column("log_stars", "", ".3f", "ln of fitted_stars, capped at 50"),
)
# Each is 0 in the common case, which a table without the column is assumed to be.
OPTIONAL = (
    _define_feature("chain", "asinh: 10 × max(chain_score - 3, 0) over the absolute snr"),
    Column("log_undersampling", "", ".3f", "ln of 3 px over the bright frame's FWHM; at least 0"),
    Column("is_imported", "", "d", "1 if dia-import wrote the difference, else 0"),
    Column("lacks_bright_frame", "", "d", "1 if the difference lacks the bright frame, else 0"),
    Column("lacks_faint_frame", "", "d", "1 if the difference lacks the faint frame, else 0"),
)
CLASSIFICATION = (
    Column("model_id", "", "s", "The model: its algorithm and a hash of its contents"),
    Column(
        "p_real",
        "",
        ".4f",
        "The model's probability that the candidate is real; empty without features",
    ),
    Column("is_real", "", "d", "1 if p_real exceeds the threshold, else 0"),
)
COLUMNS = (*DERIVED, *PORTABLE, *CONDITIONS, *OPTIONAL, *CLASSIFICATION)

# Named column sets for `dia-train --features`. Both exclude pixel positions, from which a model
# would learn the defects of one detector.
SETS = {
    "portable": tuple(column.name for column in PORTABLE),
    "paper": tuple(
        column.name
        for column in (*measurements.SEXTRACTOR, *DERIVED, *measurements.FRAME)
        if not column.is_position
    ),
}
