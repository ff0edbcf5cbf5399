"""Light-curve rows: magnitudes and limits, the reference's noise, nightly means and times."""

import numpy as np

from dia_tools.core import mask as bits
from dia_tools.core.arrays import Array
from dia_tools.core.difference import Difference
from dia_tools.core.table import Table
from dia_tools.core.wcs import compute_unit_vectors
from dia_tools.detect.photometry import Photometry, compute_magnitudes
from dia_tools.numerics.stamps import resize_stamps
from dia_tools.score.grouping import compute_ranks, group_rows

BIASED_FLAGS = bits.SATURATED | bits.BLEED  # flux_err does not cover the resulting flux error
# Epochs filter the reference differently, so its noise is never fully common to them.
MAX_REFERENCE_FRACTION = 0.9
_JD_AT_MJD_ZERO = 2400000.5


def measure_reference_fraction(difference: Difference) -> float:
    """Return the fraction of the flux variance on blank sky that comes from the reference.

    With Δ = σn² |P̂r|² + σr² |P̂n|² (Zackay et al. 2016), it is the mean of σr² |P̂n|² / Δ over the
    spatial frequencies, weighted by their information |P̂n|² |P̂r|² / Δ.
    """
    quality, psfs = difference.quality, (difference.new_psf, difference.ref_psf)
    radius = max(psf.radius for psf in psfs)
    new, ref = (np.abs(np.fft.fft2(resize_stamps(psf.terms[0], radius))) ** 2 for psf in psfs)
    ref_noise = new * (quality.ref_noise * quality.flux_ratio / quality.new_noise) ** 2
    noise = ref + ref_noise + np.finfo(np.float32).tiny
    fraction = np.average(ref_noise / noise, weights=new * ref / noise)
    return min(float(fraction), MAX_REFERENCE_FRACTION)


def build_flux_columns(
    photometry: Photometry, zero_point: Array, threshold: float
) -> dict[str, Array]:
    """Return the columns from flux to flags. Fluxes below `threshold` σ have no magnitude."""
    flux, error, flags = photometry.flux, photometry.error, photometry.flags
    snr = flux / error
    # The limit of a non-detection includes the noise of any host at that position.
    limit_error = np.where(np.abs(snr) < threshold, error, photometry.sky_error)
    magnitudes = compute_magnitudes(Photometry(flux, error, limit_error, flags), zero_point)
    for name in ("mag", "mag_err"):
        magnitudes[name] = np.where(snr >= threshold, magnitudes[name], np.nan)
    return {"flux": flux, "flux_err": error, "snr": snr, **magnitudes, "flags": flags}


def compute_independent_errors(curves: Table) -> Array:
    """Return the part of flux_err that is independent between the epochs of `curves`."""
    return np.sqrt(curves["flux_err"] ** 2 - np.nan_to_num(curves["flux_err_ref"]) ** 2)


def is_unbiased(curves: Table) -> Array:
    """Return a mask of the rows that have a flux and no saturated pixel within one FWHM."""
    return np.isfinite(curves["flux"]) & (curves["flags"].astype(int) & BIASED_FLAGS == 0)


def assign_nights(mjd: Array) -> Array:
    """Return the 0-based night of each `mjd`; a missing time is a night of its own.

    Nights are divided in the longest interval of the UTC day without an exposure, so the
    observatory's longitude is not needed.
    """
    phases = np.unique(mjd[np.isfinite(mjd)] % 1)
    gaps = np.diff(phases, append=phases[:1] + 1)
    noon = (phases + gaps / 2)[gaps.argmax()] if len(phases) else 0
    return np.unique(np.floor(mjd - noon), return_inverse=True, equal_nan=False)[1]


def bin_curves(curves: Table, nights: Array, threshold: float) -> Table:
    """Return the weighted mean of `curves` per id, filter, reference and value of `nights`.

    With weights w = 1 / (flux_err² - flux_err_ref²), the error is √(1 / Σw + ⟨flux_err_ref⟩²): the
    reference's noise does not average down. Saturated rows count only in a night without others.
    Positions and image_id are those of the row of highest weight.
    """
    keys = curves.with_columns({"night": nights})
    groups, first_rows = group_rows(keys, ["id", "filter", "ref_id", "night"])
    groups = compute_ranks(first_rows[groups])  # in the order of the input
    is_used = is_unbiased(curves)
    is_used |= np.isfinite(curves["flux"]) & (np.bincount(groups, is_used)[groups] == 0)
    weights = np.where(is_used, compute_independent_errors(curves) ** -2, 0)
    total = np.bincount(groups, weights)
    total = np.where(total > 0, total, np.nan)

    def average_rows(values: Array) -> Array:
        return np.bincount(groups, np.where(is_used, values * weights, 0)) / total

    order = np.lexsort((-weights, groups))
    binned = curves.take(order[np.unique(groups[order], return_index=True)[1]])
    reference_error = average_rows(np.nan_to_num(curves["flux_err_ref"]))
    error = np.sqrt(1 / total + reference_error**2)
    limit_error = 10 ** (0.4 * (curves["zp"] - curves["mag_limit"])) / 5
    flags = binned["flags"].astype(int)
    np.bitwise_or.at(flags, groups[is_used], curves["flags"][is_used].astype(int))
    sky_error = error * average_rows(limit_error / curves["flux_err"])
    photometry = Photometry(average_rows(curves["flux"]), error, sky_error, flags.astype(float))
    return binned.with_columns(
        {
            "mjd": np.where(total > 0, average_rows(curves["mjd"]), binned["mjd"]),
            **build_flux_columns(photometry, binned["zp"], threshold),
            "flux_err_ref": reference_error,
            "n_binned": np.bincount(groups, is_used),
        }
    )


def compute_bjd(mjd: Array, ra: Array, dec: Array) -> Array:
    """Return BJD_TDB for the UTC `mjd` of light from `ra`, `dec`; NaN where one is unknown.

    The observer is at the geocenter, which is at most 21 ms from any observatory.
    """
    import erfa

    times, indices = np.unique(np.nan_to_num(mjd), return_inverse=True)
    tai = erfa.ufunc.utctai(_JD_AT_MJD_ZERO, times)[:2]
    tt = erfa.ufunc.taitt(*tai)[1]
    tdb = tt + erfa.ufunc.dtdb(_JD_AT_MJD_ZERO, tt, 0, 0, 0, 0) / erfa.DAYSEC
    earth = erfa.ufunc.epv00(_JD_AT_MJD_ZERO, tdb)[1]["p"]
    delay = np.sum(earth[indices] * compute_unit_vectors(ra, dec), axis=1) / erfa.DC
    return np.where(np.isfinite(mjd), _JD_AT_MJD_ZERO + tdb[indices] + delay, np.nan)
