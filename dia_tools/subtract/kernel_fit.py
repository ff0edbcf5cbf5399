"""The least-squares matching kernel (Sánchez et al. 2019, eq. 3), for any basis."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError
from dia_tools.core.kernel import KernelField, evaluate_monomials
from dia_tools.core.mesh import Mesh
from dia_tools.numerics.field_fit import Equations, FieldModel, marginalize_columns
from dia_tools.numerics.robust import compute_median, compute_weighted_median
from dia_tools.numerics.smooth_field import fit_smooth_field
from dia_tools.subtract.bases import Basis
from dia_tools.subtract.design import Design
from dia_tools.subtract.matching import Matching
from dia_tools.subtract.nuisance_parameters import (
    INITIAL_PRECISION,
    NUISANCE_COUNT,
    compute_robust_weights,
    compute_weight_limits,
    estimate_prior_precision,
    fit_nuisance_trends,
    fit_nuisance_values,
    make_nuisance_columns,
    refit_stars,
)
from dia_tools.subtract.source_noise import compute_noise_gram, subtract_noise_bias
from dia_tools.subtract.stamps import Stamps, find_changed_pixels

MAX_ORDER = 3
_TRIAL_SIZE = 32  # basis functions in the trial fits that identify outliers
_TRIAL_COUNT = 4
_MIN_SHIFT_TREND = 0.05  # pixels rms; a smaller trend of the per-star offsets is noise
_MIN_STAMPS_FOR_OFFSET = 12
# The PSFs give the initial flux ratio to this σ, plus a multiple of its noise for their widths.
_SUM_PRIOR, _SUM_NOISE_FACTOR = 0.05, 6
_MAX_SUM_DISCREPANCY = 0.5  # of its logarithm; wings that the PSFs miss explain less
_SHAPE_ERROR = 0.005  # typical flux error from the shape of a fitted kernel
_MIN_RATIO_SNR = 3  # below it a ratio of fluxes is meaningless
_TAIL_QUANTILES = {0.96: 2.05, 0.99: 2.58}  # of the absolute value of a unit Gaussian
_MAX_TAIL_FACTOR = 1.7  # beyond it the tail consists of variable stars
_MIN_RATIO = 1e-3  # keeps a logarithm finite
_MIN_RATIO_ERROR = 0.001  # flat fields and linearity are rarely better


@dataclass(frozen=True)
class KernelFit:
    kernel: KernelField  # with a constant sum, in the units of the stamps
    flux_offsets: Array  # per star: ln(target flux / predicted flux)
    flux_errors: Array


def fit_kernel(
    stamps: Stamps,
    basis: Basis,
    known: KernelField | None = None,
    orders: tuple[int, int] = (0, MAX_ORDER),
    smoothing: float = 1.0,
) -> KernelFit:
    """Fit a kernel, cross-validating its size, regularization and spatial order in `orders`.

    If `known` is given, a correction to it is fitted. `smoothing`, in [0, 1], sets how
    strongly noise in the source frame may damp the high frequencies of the kernel.
    """
    design, stamp_count = Design.build(stamps, basis.functions, known), len(stamps.x)
    pixel_counts = np.maximum(np.sum(stamps.window * (stamps.weight > 0), axis=(1, 2)), 1)

    def build_equations(grams: Array, precision: Array, weights: Array) -> Equations:
        # A low weight scales the noise of a stamp, but not its nuisance priors.
        reduced = marginalize_columns(grams, precision / weights[:, None])
        penalty_scale = np.einsum("n,nii->", weights, reduced[:, 1:-1, 1:-1]) / len(basis.penalty)
        penalty = basis.penalty[: reduced.shape[-1] - 1] * penalty_scale
        return Equations(reduced, weights, pixel_counts, stamps.x, stamps.y, stamps.shape, penalty)

    size = min(_TRIAL_SIZE, len(basis.functions))
    trials = list(dict.fromkeys(replace(m, size=min(m.size, size)) for m in basis.models))
    model = trials[len(trials) // 2]
    background = np.ones((stamp_count, 1, design.target.shape[1]), np.float32)
    equations = build_equations(
        design.compute_grams(background, size), np.zeros((stamp_count, 1)), np.ones(stamp_count)
    )
    initial = equations.solve(model)[0]
    prediction, held_out = (
        design.known_model + design.predict(c) for c in (initial, equations.cross_validate(model))
    )
    refitted = (design.unflatten(refit_stars(design, p), np.nan) for p in (prediction, held_out))
    # A trial basis is too small for a deconvolution, whose residuals would pass for changes.
    is_static = ~find_changed_pixels(stamps, *refitted) | stamps.is_deconvolution
    stamps = replace(stamps, weight=stamps.weight * is_static)
    design = replace(design, weight=design.weight * is_static[:, design.aperture])
    grams = design.compute_grams(make_nuisance_columns(design, prediction), len(basis.functions))

    fixed = np.zeros(basis.functions.shape[1:]) if known is None else known.terms[0]
    kernel = fixed + np.tensordot(initial, basis.functions[:size], 1)
    column_kernels = [0 * kernel, kernel, *np.gradient(kernel), *basis.functions, -fixed]
    noise_levels = design.weight.sum(axis=1) * stamps.source_variance
    subtract_noise_bias(
        grams,
        compute_noise_gram(column_kernels, stamps, smoothing),
        noise_levels,
        0.72 - 0.22 * smoothing,
    )

    # Few stars cannot separate the wings of the kernel from the sky, so its sum has a prior.
    prior = np.zeros(grams.shape[-1])
    prior[[NUISANCE_COUNT, -1]] = 1, 1 - fixed.sum()
    sum_variance = _SUM_PRIOR**2 + (_SUM_NOISE_FACTOR * stamps.scale_error) ** 2
    grams += np.outer(prior, prior) / (sum_variance * stamp_count)

    varying_size, area = min(basis.varying_sizes[0], size), design.target.shape[1]
    precision, weights, offset = _estimate_star_weights(
        grams, build_equations, area, size, model, varying_size, min(orders[1], 2)
    )
    _subtract_target_offset(grams, offset)
    equations = build_equations(grams, precision, weights)
    model = equations.choose(basis.models, basis.varying_sizes, orders)
    for _ in range(2):
        equations = replace(equations, weights=_compute_weights(equations, model, grams, area))
    coefficients = equations.solve(model)
    terms = np.tensordot(coefficients, basis.functions, 1)
    local_coefficients = equations.evaluate_at_stamps(coefficients)
    values, errors = fit_nuisance_values(grams, local_coefficients)
    noise_factors = np.sqrt(np.maximum(equations.compute_chi2(local_coefficients), 1))
    errors *= noise_factors[:, None]
    monomials = evaluate_monomials(stamps.x, stamps.y, stamps.shape, model.order)
    trends = fit_nuisance_trends(values, errors / np.sqrt(equations.weights)[:, None], monomials)[
        :, 2:
    ]
    terms += np.tensordot(
        trends * (np.std(monomials @ trends, axis=0) > _MIN_SHIFT_TREND),
        column_kernels[2:NUISANCE_COUNT],
        1,
    )
    if known is not None:
        terms = np.pad(terms, ((0, max(len(known.terms) - len(terms), 0)), (0, 0), (0, 0)))
        terms[: len(known.terms)] += known.terms
    # The flux ratio varies on smaller scales than a polynomial can follow, so it is fitted apart.
    sums = terms.sum(axis=(1, 2))
    local_sums = KernelField(terms, stamps.shape).evaluate_monomials(stamps.x, stamps.y) @ sums
    terms[1:] -= (sums[1:] / sums[0])[:, None, None] * terms[0]
    ratios, ratio_errors = 1 + values[:, 1], errors[:, 1]
    if not stamps.is_deconvolution:  # where the error of the kernel's shape would dominate
        prediction = design.known_model + design.predict(local_coefficients)
        ratios, ratio_errors = _measure_flux_ratios(stamps, design, prediction, ratios)
        ratio_errors *= noise_factors
    log_ratios = np.log(np.maximum(ratios * local_sums / sums[0], _MIN_RATIO))
    return KernelFit(KernelField(terms, stamps.shape), log_ratios, ratio_errors)


def _measure_flux_ratios(
    stamps: Stamps, design: Design, prediction: Array, fitted_ratios: Array
) -> tuple[Array, Array]:
    """Return the flux of each target over that of its `prediction`, and the relative error.

    Noise in the prediction biases the least-squares `fitted_ratios` of faint stars. Weighting by
    the PSF avoids that, but mistakes an error of the kernel's shape for one of its sum.
    """
    precision = stamps.weight[:, design.aperture]
    is_usable = precision > 0
    weights = stamps.psf[:, design.aperture] * is_usable
    # Weights of zero sum ignore a local error of the sky.
    weights -= is_usable * (weights.sum(axis=1) / np.maximum(is_usable.sum(axis=1), 1))[:, None]
    measured, predicted = (
        np.einsum("np,np->n", weights, signal, dtype=float)
        for signal in (design.target + design.known_model, prediction)
    )
    noise = np.sqrt(np.sum(weights**2 / np.where(is_usable, precision, 1), axis=1) + 1e-12)
    is_detected = predicted > _MIN_RATIO_SNR * noise
    predicted = np.where(is_detected, predicted, noise)
    ratios, errors = np.where(is_detected, measured / predicted, 1), noise / predicted
    shape_bias = compute_weighted_median(ratios - fitted_ratios, errors**-2)
    return ratios - shape_bias / (1 + _SHAPE_ERROR**-2 / np.sum(errors**-2)), errors


def build_matching(
    stamps: Stamps, fit: KernelFit, target_kernel: KernelField, convolved: str
) -> Matching:
    """Return the matching whose `new` filters the target and whose `ref` filters the source."""
    log_ratios = np.log(stamps.scales) + fit.flux_offsets
    field = fit_smooth_field(stamps.x, stamps.y, log_ratios, fit.flux_errors, stamps.shape)
    discrepancy = field.level - np.log(stamps.scales).mean()
    if abs(discrepancy) > _MAX_SUM_DISCREPANCY + _SUM_NOISE_FACTOR * stamps.scale_error:
        raise DataError(
            f"{stamps.names}: the kernel's sum is {np.exp(discrepancy):.2g} times the flux ratio "
            "of the stars, so it does not match their PSFs; check the alignment and kernel options"
        )
    error = field.level_error if field.is_constant else field.held_out_error.values
    # Color terms have a long tail, which a Gaussian of the core's width would take for changes.
    residuals = np.abs(log_ratios - field.level - field.offset.at(stamps.x, stamps.y))
    residuals *= field.scatter / np.hypot(fit.flux_errors, field.scatter)
    tail = max(np.quantile(residuals, q, method="lower") / z for q, z in _TAIL_QUANTILES.items())
    scatter = np.clip(tail, field.scatter, _MAX_TAIL_FACTOR * field.scatter)
    ratio_error = np.hypot(np.full(field.offset.values.shape, scatter), error)
    return Matching(
        target_kernel,
        KernelField(fit.kernel.terms * np.exp(field.level), stamps.shape),
        convolved,
        np.column_stack([stamps.x, stamps.y]),
        Mesh(np.exp(field.offset.values), stamps.shape),
        Mesh(np.hypot(ratio_error, _MIN_RATIO_ERROR), stamps.shape),
    )


def _estimate_star_weights(
    grams: Array,
    build_equations: Callable[[Array, Array, Array], Equations],
    area: int,
    size: int,
    model: FieldModel,
    varying_size: int,
    order: int,
) -> tuple[Array, Array, float]:
    """Return nuisance precisions, stamp weights and the common background.

    They are estimated from trial fits with the first `size` basis functions.
    """
    leading = np.append(np.arange(NUISANCE_COUNT + size), -1)
    grams = grams[:, leading[:, None], leading]
    precision, weights, offset = (
        np.tile(INITIAL_PRECISION, (len(grams), 1)),
        compute_weight_limits(grams),
        0.0,
    )
    for iteration in range(_TRIAL_COUNT):
        trial = build_equations(grams, precision, weights)
        if iteration == 1:
            model = trial.choose([model], [varying_size], (0, order))
        stamp_coefficients = trial.evaluate_at_stamps(trial.solve(model))
        values, errors = fit_nuisance_values(grams, stamp_coefficients)
        weights = _compute_weights(trial, model, grams, area)
        if len(grams) >= _MIN_STAMPS_FOR_OFFSET:
            # In crowded fields, blending biases the two sky estimates differently.
            median_offset = compute_median(values[:, 0])
            _subtract_target_offset(grams, median_offset)
            values[:, 0] -= median_offset
            offset += median_offset
        errors /= np.sqrt(weights)[:, None]
        terms = evaluate_monomials(trial.x, trial.y, trial.shape, model.order)
        precision = estimate_prior_precision(
            values - terms @ fit_nuisance_trends(values, errors, terms), errors
        )
    return precision, weights, offset


def _compute_weights(equations: Equations, model: FieldModel, grams: Array, area: int) -> Array:
    """Return the weight of each stamp, from its excess χ² per pixel of the whole `area`."""
    # Cross-validate: otherwise the kernel overfits a supernova on a bright host.
    chi2 = equations.compute_chi2(equations.cross_validate(model))
    chi2 = 1 + (chi2 - 1) * equations.pixels / area
    return np.minimum(compute_robust_weights(chi2), compute_weight_limits(grams))


def _subtract_target_offset(grams: Array, offset: float) -> None:
    """Update `grams` in place for the subtraction of `offset` from every target pixel."""
    grams[:, -1] -= offset * grams[:, 0]
    grams[:, :, -1] -= offset * grams[:, :, 0]
