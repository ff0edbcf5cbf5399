"""Difference files, as described in docs/formats.md."""

import math
from typing import BinaryIO

import numpy as np

from dia_tools.core.arrays import Shape
from dia_tools.core.difference import Difference, Quality
from dia_tools.core.kernel import KernelField, Psf, make_moffat
from dia_tools.core.mesh import Mesh
from dia_tools.io.bundle_parts import (
    FWHM_RANGE,
    MASK_CARDS,
    SCATTER_CARD,
    Bundle,
    build_record_cards,
    open_bundle,
)
from dia_tools.io.fits_writer import Cards, Plane, escape_text, unescape_text, write_bundle
from dia_tools.io.frames import build_frame_plane
from dia_tools.io.keywords import read_metadata

_LARGE_PLANES = {"pixels": "DIFF", "variance": "DIFF_VAR", "mask": "DIFF_MASK", "score": "SCORE"}
_LARGE_PLANES |= {"flux_error": "FLUX_ERR", "science": "SCI", "reference": "REF"}
# field: keyword, comment
_QUALITY = {
    "registration_scatter": SCATTER_CARD,
    "flux_ratio": ("FLUXRAT", "flux ratio, new over reference"),
    "star_chi2": ("STARCHI2", "median chi-square per pixel on stars"),
    "stars": ("FITSTARS", "sources in the fit"),
    "masked_fraction": ("MASKFRAC", "fraction of pixels with any mask bit"),
    "flux_limit": ("FLUXLIM", "flux of a 5 sigma point source"),
    "fwhm": ("DIFFFWHM", "[px] FWHM of the difference's PSF"),
    "new_fwhm": ("NEWFWHM", "[px]"),
    "ref_fwhm": ("REFFWHM", "[px]"),
    "new_sky": ("NEWSKY", ""),
    "ref_sky": ("REFSKY", "in the reference's units"),
    "new_noise": ("NEWNOISE", "sky noise"),
    "ref_noise": ("REFNOISE", "sky noise, in the reference's units"),
    "gain": ("NEWGAIN", "electrons per unit; 0: from a noise plane"),
    "noise_scale": ("NOISESCL", "measured over predicted noise of SCORE"),
    "position_error": ("POSERR", "[px] per axis, from star residuals"),
    "flux_error": ("FLUXSCAT", "fraction of a star that fails to cancel"),
    "spatial_order": ("KERORDER", "order of the variation over the field"),
    "convolved": ("CONVOLVD", "frame that was convolved"),
}


def write_difference(stream: BinaryIO, difference: Difference, history: str) -> None:
    meta, quality = difference.meta, difference.quality
    limit = None
    if meta.zero_point is not None and quality.flux_limit > 0:
        limit = meta.zero_point - 2.5 * math.log10(quality.flux_limit)
    cards = {
        "DIAREF": (escape_text(difference.ref_id), "the reference's id"),
        "DIAMETH": (difference.method, "subtraction method"),
        **build_record_cards(quality, _QUALITY),
        "MAGLIM": (limit, "magnitude of a 5 sigma point source"),
    }
    planes = [
        build_frame_plane("DIFF", difference.pixels, meta, cards),
        Plane("DIFF_VAR", difference.variance),
        Plane("DIFF_MASK", difference.mask, MASK_CARDS),
        *_build_psf_planes("DIFF_PSF", difference.psf),
        Plane("SCORE", difference.score),
        Plane("SCI", difference.science),
        Plane("REF", difference.reference),
        Plane("FLUX_ERR", difference.flux_error),
    ]
    if difference.kernel is not None:
        planes += _build_field_planes("KERNEL", difference.kernel, {})
    planes += _build_psf_planes("SCI_PSF", difference.new_psf)
    planes += _build_psf_planes("REF_PSF", difference.ref_psf)
    if difference.ratio.values.size > 1:
        planes.append(Plane("FLUX_RATIO", difference.ratio.values))
    del difference  # see write_planes
    write_bundle(stream, "difference", planes, (*meta.history, history))


def read_difference(path: str) -> Difference:
    """Return the difference in `path`, with its large planes memory-mapped."""
    with open_bundle(path, "difference") as bundle:
        planes = {field: bundle.map_plane(name) for field, name in _LARGE_PLANES.items()}
        bundle.check_shapes(*planes.values())
        shape, quality = planes["pixels"].shape, bundle.read_record(Quality, _QUALITY)
        widths = quality.fwhm, quality.new_fwhm, quality.ref_fwhm
        bundle.check_values("FWHM", all(FWHM_RANGE[0] < fwhm < FWHM_RANGE[1] for fwhm in widths))
        ratio = bundle.read_small_plane("FLUX_RATIO") if "FLUX_RATIO" in bundle else np.ones((1, 1))
        bundle.check_values("FLUX_RATIO", ratio.ndim == 2 and ratio.min() > 0)
        return Difference(
            **planes,
            psf=_read_psf(bundle, "DIFF_PSF", shape),
            method=str(bundle.header["DIAMETH"]),
            meta=read_metadata(bundle.name, bundle.header),
            ref_id=unescape_text(bundle.header["DIAREF"]),
            quality=quality,
            kernel=_read_field(bundle, "KERNEL", shape) if "KERNEL" in bundle else None,
            new_psf=_read_psf(bundle, "SCI_PSF", shape, quality.new_fwhm),
            ref_psf=_read_psf(bundle, "REF_PSF", shape, quality.ref_fwhm),
            ratio=Mesh(ratio, shape),
        )


def _build_psf_planes(name: str, psf: Psf) -> list[Plane]:
    enclosed = float(psf.terms[0].sum())
    cards = {"ENCLOSED": (enclosed, "fraction of the flux in the stamp")}
    return _build_field_planes(name, KernelField(psf.terms / enclosed, psf.shape), cards)


def _read_psf(bundle: Bundle, name: str, shape: Shape, fwhm: float | None = None) -> Psf:
    """Return the PSF `name`, or a Moffat profile of `fwhm` if it is absent, as in release 0.1.0."""
    if fwhm and name not in bundle:
        return KernelField(make_moffat(int(5 * fwhm) + 2, fwhm)[None], shape)
    terms = _read_field(bundle, name, shape).terms * bundle.read_card(name, "ENCLOSED", 1e-3, 1e3)
    bundle.check_values(name, 1e-3 < terms[0].sum() < 1e3 and np.abs(terms).max() < 1e3)
    return KernelField(terms, shape)


def _build_field_planes(name: str, field: KernelField, cards: Cards) -> list[Plane]:
    """Return the image at the frame's center, which any tool can show, and the variation."""
    terms = field.terms.astype(np.float32)
    variation = [Plane(f"{name}_XY", terms[1:])] if field.order else []
    return [Plane(name, terms[0], cards), *variation]


def _read_field(bundle: Bundle, name: str, shape: Shape) -> KernelField:
    terms = bundle.read_small_plane(name)[None]
    if f"{name}_XY" in bundle:
        terms = np.concatenate([terms, bundle.read_small_plane(f"{name}_XY")])
    count, rows, columns = terms.shape
    is_triangular = math.isqrt(8 * count + 1) ** 2 == 8 * count + 1
    bundle.check_values(name, is_triangular and rows == columns and rows % 2)
    return KernelField(terms, shape)
