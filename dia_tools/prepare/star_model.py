"""Classification of sources as stars, galaxies or detector artifacts by one mixture model.

Each source has u = ln FWHM and an ellipticity e, with measurement errors. Given a stellar
locus (μ, ē) with intrinsic scatter s, the classes have the densities

    star:      Student's t around (μ, ē), of scale² = s² + error²
    galaxy:    any smooth distribution of u above μ; either round or elongated
    artifact:  broad, or a second locus below μ; both decline with the width in pixels

Every bright source is tried as the locus, with the class fractions fitted by
expectation-maximization. Another image or a catalog contributes a likelihood ratio per source.
"""

from dataclasses import dataclass, replace

import numpy as np

from dia_tools.core.arrays import Array, Shape
from dia_tools.core.kernel import evaluate_monomials, list_exponents
from dia_tools.core.sources import Sources
from dia_tools.numerics.robust import compute_mad_sigma, compute_weighted_median

MIN_STAR_FWHM = 1.1  # pixels; narrower stars are indistinguishable from single pixels
FIXED_EVIDENCE = 1e6  # likelihood ratio of a source that stays on one pixel after a dither
UNMATCHED_EVIDENCE = 10.0  # one bright sky source in ten may be a transient or a blend
_CERTAIN_PROBABILITY, _ARTIFACT_WIDTH_RATIO = 0.99, 0.8
_MIN_SAMPLED_FWHM = 2.2  # pixels; below it the measured width depends on the subpixel position
_DEFAULT_FWHM = 2.0  # without any source; small, so that nothing real is masked as a cosmic ray
_MAX_SHAPE_ERROR = 0.19  # above this a size is mostly noise
_LOCUS_SCATTERS = np.array([0.015, 0.05])  # for a uniform PSF, and one that varies over the field
_STUDENT_DOF = 4
_LOCUS_ELLIPTICITY = 0.06  # prior scale of |ē|; heavy-tailed, for trailed stars
_GALAXY_SIZES = np.arange(0.3, 4, 0.35)  # u of the components of the galaxy size distribution
_GALAXY_SIZE_WIDTH = 0.2
_STAR_ELLIPTICITY, _GALAXY_ELLIPTICITY = 0.03, 0.15  # intrinsic scatter of each component
_ARTIFACT_FWHM, _ARTIFACT_SLOPE = 2.6, 8  # resampling blurs an artifact up to about this width
_ARTIFACT_DENSITY, _OUTLIER_DENSITY = 0.5, 5e-3  # per unit volume of (u, e)
_ARTIFACT_LOCUS_LOG_PRIOR = -3.0  # one frame in twenty has blurred artifacts of a single size
_MIN_ARTIFACT_COUNT = 20  # shrinks the density estimate, since a few transients are also unmatched
_MIN_CONFIRMED_STARS = 6  # with counterparts; fewer could be chance matches or parts of stars
_DISTINCT_LOCI = 0.2  # difference of u between loci that are different explanations
_SAMPLE_PER_OCTAVE, _TRIALS_PER_BIN, _TRIAL_BIN = 100, 2, 0.12  # these bound the cost
_INITIAL_FRACTIONS = np.array([0.5, 0.3, 0.1, 0.1])  # star, galaxy, broad and locus artifact
_INITIAL_ROUND_FRACTION, _ROUND_PRIOR_COUNT = 0.2, 4  # most galaxies are elongated
_SIZE_PRIOR_COUNT, _MIN_COMPONENT_MASS = 0.3, 0.3  # these regularize the galaxy sizes
_TRAIL_ELLIPTICITY = 0.5  # galaxies rarely exceed it
_TRAILED_PRIOR = 0.1  # probability of a locus of any ellipticity
_LOCUS_WIDTH_EXPONENT = 0.25  # its members share one width, so none pays the whole prior
_MIN_RESOLVED_FWHM = 0.8 * MIN_STAR_FWHM  # allows for the error of a width
_MIN_LOCUS_FWHM, _MIN_LOCUS_SOFTNESS = 1.2 * MIN_STAR_FWHM, 0.1  # the prior of a locus ends here
_MAX_ARTIFACT_LOCUS_FWHM = 1.3 * _ARTIFACT_FWHM
_COUNT_ODDS_EXPONENT = 4  # round galaxies of one size rarely outnumber the stars severalfold
_TINY = 1e-300  # keeps a logarithm finite
_EM_ITERATIONS = 5
_STARS_PER_TREND_TERM, _TREND_ITERATIONS = 4, 4
_TREND_TOLERANCE = 0.05  # fraction of the stars whose class may still change
_MIN_ALTERNATIVE_PROBABILITY = 1e-3


@dataclass(frozen=True)
class StarModel:
    """The posterior of the mixture."""

    sources: Sources  # with star_probability and artifact_probability
    fwhm: float  # pixels, of the stellar locus
    probability: float  # of that locus, against all distinct alternatives
    min_fwhm: float  # minor-axis FWHM of the narrowest locus that is not excluded

    @property
    def stars(self) -> Sources:
        return self.sources[self.sources.star_probability > 0.5]

    def select_artifacts(self, evidence: Array, core_fwhm: float) -> Array:
        """Return a mask of the sources that are safe to remove: those with no counterpart on the
        sky that are also too narrow for a star, or that are fixed on the detector.

        `core_fwhm` is the width of the sharpest structure of the PSF, such as a trail's.
        """
        is_narrow = self.sources.minor_fwhm < _ARTIFACT_WIDTH_RATIO * self.min_fwhm
        if core_fwhm < min(
            self.fwhm / 2, _MAX_ARTIFACT_LOCUS_FWHM
        ):  # a part of such a star is narrow along one axis
            is_narrow &= self.sources.fwhm < core_fwhm / _ARTIFACT_WIDTH_RATIO
        is_narrow &= self.min_fwhm > _MIN_SAMPLED_FWHM
        is_certain = self.sources.artifact_probability > _CERTAIN_PROBABILITY
        return (is_certain & is_narrow & (evidence > 1)) | (evidence >= FIXED_EVIDENCE)


@dataclass(frozen=True)
class _Shapes:
    log_size: Array
    ellipticity: Array
    error: Array
    artifact_density: Array
    evidence: Array
    width_prior: Array  # relative probability that an artifact is this wide

    def take(self, indices: Array) -> _Shapes:
        return _Shapes(*(values[indices] for values in vars(self).values()))


def fit_star_model(sources: Sources, shape: Shape, evidence: Array | float = 1.0) -> StarModel:
    """Return the posterior for the `sources` of a frame of `shape`.

    `evidence` is P(counterpart data | artifact) / P(counterpart data | sky) for each source.
    Sources with a NaN `fwhm`, such as saturated ones, are neither stars nor artifacts.
    """
    shapes = _Shapes(
        np.log(sources.fwhm),
        sources.ellipticity,
        sources.shape_error,
        np.full(len(sources), _ARTIFACT_DENSITY),
        np.broadcast_to(evidence, len(sources)),
        1 / (1 + (sources.minor_fwhm / _ARTIFACT_FWHM) ** _ARTIFACT_SLOPE),
    )
    is_resolved = (sources.minor_fwhm > _MIN_RESOLVED_FWHM) | np.isnan(sources.fwhm)
    is_usable = is_resolved & (sources.shape_error < _MAX_SHAPE_ERROR) & np.isfinite(sources.fwhm)
    rows = _select_precise(sources, np.flatnonzero(is_usable), np.log(2), _SAMPLE_PER_OCTAVE)
    is_trial = sources.fwhm[rows] > MIN_STAR_FWHM
    trials = _select_precise(sources[rows], np.flatnonzero(is_trial), _TRIAL_BIN, _TRIALS_PER_BIN)
    if not len(trials):
        unclassified = replace(
            sources, star_probability=0 * sources.x, artifact_probability=1.0 - is_resolved
        )
        return StarModel(unclassified, _DEFAULT_FWHM, 0.0, MIN_STAR_FWHM)

    # Sources without a counterpart show what the artifacts of this frame look like.
    # Fixed artifacts are certain, so they also explain a similar source that matches by chance.
    evidence = shapes.evidence[rows]
    shapes.artifact_density[rows] += np.where(
        evidence > 1,
        _estimate_density(shapes.take(rows), evidence > 1),
        _estimate_density(shapes.take(rows), evidence >= FIXED_EVIDENCE),
    )
    sample = shapes.take(rows)
    centers = np.repeat(trials, len(_LOCUS_SCATTERS))
    scatters = np.tile(_LOCUS_SCATTERS, len(trials))
    log_posterior, star_posterior, second = _compare_loci(sample, centers, scatters)
    posterior = np.exp(log_posterior - np.logaddexp.reduce(log_posterior))
    log_sizes = sample.log_size[centers]
    grouped = (np.abs(log_sizes[:, None] - log_sizes) < _DISTINCT_LOCI) @ posterior
    best = np.argmax(log_posterior + np.log(grouped + _TINY))

    weights = np.zeros(len(sources))
    weights[rows] = star_posterior[best]
    star, artifact = _classify_sources(sources, shapes, weights, shape)
    classified = replace(
        sources,
        star_probability=star * is_resolved,
        artifact_probability=np.where(is_resolved, artifact, 1),
    )
    weights = (star * is_usable) / (shapes.error**2 + _LOCUS_SCATTERS[1] ** 2)
    plausible = list(centers[posterior > _MIN_ALTERNATIVE_PROBABILITY])
    # Misspecified galaxies could outweigh real stars, so only counterparts exclude a second locus.
    probability = float(grouped[best])
    if second is not None:
        members = star_posterior[second] > 0.5
        if np.median(shapes.evidence[rows][members]) <= 1:
            odds = (members.sum() / max(star.sum(), 1)) ** _COUNT_ODDS_EXPONENT
            probability = min(probability, float(1 / (1 + odds)))
            if odds > _MIN_ALTERNATIVE_PROBABILITY:
                plausible.append(centers[second])
    return StarModel(
        classified,
        compute_weighted_median(sources.fwhm, weights)
        if weights.any()
        else np.exp(log_sizes[best]),
        probability,
        float(sources.minor_fwhm[rows][plausible].min()),
    )


def _select_precise(sources: Sources, rows: Array, bin_width: float, count: int) -> Array:
    """Return the `count` most precise `rows` in each bin of ln FWHM."""
    bins = np.floor(np.log(sources.fwhm[rows]) / bin_width)
    order = np.lexsort((sources.shape_error[rows], bins))
    rank = np.arange(len(rows)) - np.searchsorted(bins[order], bins[order])
    return rows[order[rank < count]]


def _compute_student_density(squared_distance: Array, variance: Array | float, ndim: int) -> Array:
    """Return the density of an isotropic t distribution in 1 or 2 dimensions."""
    normalization = {1: 0.375, 2: 1 / (2 * np.pi)}[ndim]  # Γ((ν+d)/2) / Γ(ν/2) (νπ)^(d/2)
    falloff = (1 + squared_distance / (_STUDENT_DOF * variance)) ** (-(_STUDENT_DOF + ndim) / 2)
    return normalization * falloff / variance ** (ndim / 2)


def _compute_step(values: Array) -> Array:
    """Return a logistic approximation of the normal distribution function."""
    return 0.5 + 0.5 * np.tanh(0.85 * values)


def _compute_shape_density(shapes: _Shapes, ellipticity: Array | complex, scatter: float) -> Array:
    distance = np.abs(shapes.ellipticity - ellipticity) ** 2
    return _compute_student_density(distance, shapes.error**2 + scatter**2, 2)


def _compute_star_density(
    shapes: _Shapes, log_size: Array, ellipticity: Array, variance: Array
) -> Array:
    size_density = _compute_student_density((shapes.log_size - log_size) ** 2, variance, 1)
    return size_density * _compute_shape_density(shapes, ellipticity, _STAR_ELLIPTICITY)


def _estimate_density(shapes: _Shapes, is_member: Array) -> Array:
    """Return the leave-one-out kernel density of the members, at each of `shapes`."""
    members = np.flatnonzero(is_member)
    centers = shapes.take(members[:, None])
    variance = shapes.error**2 + _LOCUS_SCATTERS[0] ** 2
    density = _compute_star_density(shapes, centers.log_size, centers.ellipticity, variance)
    density[np.arange(len(members)), members] = 0
    return density.sum(axis=0) / (len(members) + _MIN_ARTIFACT_COUNT)


def _fit_mixture(
    shapes: _Shapes, locus: tuple[Array, Array, Array], star: Array, artifact_locus: Array | float
) -> tuple[Array, Array]:
    """Return the (loci, sources) likelihoods and the (classes, loci, sources) posteriors.

    `locus` is (μ, ē, scale²), `star` the density of the star class, and `artifact_locus` that of
    the second locus. The classes are star, galaxy, broad artifact and locus artifact.
    """
    log_size, _, variance = locus
    is_larger = _compute_step((shapes.log_size - log_size) / np.sqrt(variance))
    components = np.exp(
        -(((shapes.log_size - _GALAXY_SIZES[:, None]) / _GALAXY_SIZE_WIDTH) ** 2) / 2
    )
    components /= np.sqrt(2 * np.pi) * _GALAXY_SIZE_WIDTH
    mass = _compute_step(
        (_GALAXY_SIZES - log_size.mean(axis=1, keepdims=True)) / _GALAXY_SIZE_WIDTH
    )
    median = complex(np.median(shapes.ellipticity.real), np.median(shapes.ellipticity.imag))
    round_density = _compute_shape_density(shapes, median, _STAR_ELLIPTICITY)
    elongated_density = _compute_shape_density(shapes, median, _GALAXY_ELLIPTICITY)
    broad = shapes.artifact_density * shapes.evidence * shapes.width_prior + _OUTLIER_DENSITY

    locus_odds = shapes.evidence * shapes.width_prior**_LOCUS_WIDTH_EXPONENT
    size_weights, round_fraction = (
        mass / mass.sum(axis=1, keepdims=True),
        np.array([[_INITIAL_ROUND_FRACTION]]),
    )
    fractions = _INITIAL_FRACTIONS[:, None, None]
    for _ in range(_EM_ITERATIONS):
        scaled_weights = size_weights / np.maximum(mass, _MIN_COMPONENT_MASS)
        size_density = scaled_weights @ components + 1e-30
        shape_density = round_fraction * round_density + (1 - round_fraction) * elongated_density
        galaxy = is_larger * size_density * shape_density
        terms = fractions * np.stack(
            np.broadcast_arrays(star, galaxy, broad, artifact_locus * locus_odds)
        )
        likelihood = terms.sum(axis=0)
        terms /= likelihood
        # Half a pseudo-count per class keeps a few sources from deciding the fractions.
        counts = terms.sum(axis=2, keepdims=True) + 0.5
        fractions = counts / counts.sum(axis=0)
        size_weights = (
            scaled_weights * ((terms[1] / size_density) @ components.T) + _SIZE_PRIOR_COUNT * mass
        )
        size_weights /= size_weights.sum(axis=1, keepdims=True)
        is_round = terms[1] * round_fraction * round_density / shape_density
        round_fraction = (is_round.sum(axis=1, keepdims=True) + 0.5) / (
            counts[1] + _ROUND_PRIOR_COUNT
        )
    return likelihood, terms


def _compare_loci(
    sample: _Shapes, centers: Array, scatters: Array
) -> tuple[Array, Array, int | None]:
    """Return the log posterior of each trial locus, its star posteriors, and the index of the
    trial that serves as the second locus, if the best trial has one."""
    center = sample.take(centers[:, None])
    variance = sample.error**2 + center.error**2 + scatters[:, None] ** 2
    locus = center.log_size, center.ellipticity, variance
    star = _compute_star_density(sample, *locus)
    # The source that defines a locus is drawn from the prior of loci, not from the locus.
    prior = _compute_student_density(
        np.abs(center.ellipticity) ** 2, _LOCUS_ELLIPTICITY**2 + center.error**2, 2
    )
    prior = ((1 - _TRAILED_PRIOR) * prior + _TRAILED_PRIOR / np.pi) / np.ptp(_GALAXY_SIZES)
    prior *= _compute_step((center.log_size - np.log(_MIN_LOCUS_FWHM)) / _MIN_LOCUS_SOFTNESS)
    trial_rows = np.arange(len(centers))
    star[trial_rows, centers] = prior[:, 0]

    def evaluate(rows: Array, artifact_locus: Array | float) -> tuple[Array, Array]:
        subset = locus[0][rows], locus[1][rows], locus[2][rows]
        likelihood, terms = _fit_mixture(sample, subset, star[rows], artifact_locus)
        own_star = terms[0][np.arange(len(rows)), centers[rows]]
        log_posterior = np.log(likelihood).sum(axis=1) + np.log(own_star + _TINY)
        terms[0][np.arange(len(rows)), centers[rows]] = 1
        # Each member of a locus could have defined it; count the locus once.
        log_posterior -= np.log(terms[0].sum(axis=1)) / 2
        return log_posterior, terms[0]

    log_posterior, star_posterior = evaluate(trial_rows, 0.0)
    log_sizes = center.log_size[:, 0]
    is_narrow = log_sizes < np.log(_MAX_ARTIFACT_LOCUS_FWHM)
    second = int(np.argmax(np.where(is_narrow, log_posterior, -np.inf)))
    wider = np.flatnonzero(log_sizes > log_sizes[second] + _DISTINCT_LOCI)
    if not is_narrow.any() or not len(wider):
        return log_posterior, star_posterior, None
    # Nothing on the sky is narrower than a star, however alike the wider sources are.
    evidence = sample.evidence[star_posterior[second] > 0.5]
    if np.sum(evidence < 1) >= max(_MIN_CONFIRMED_STARS, len(evidence) / 2):
        log_posterior[wider] = -np.inf
        return log_posterior, star_posterior, None
    with_second, posterior_with_second = evaluate(wider, star[second])
    with_second += _ARTIFACT_LOCUS_LOG_PRIOR
    # The knots of a satellite trail are alike too, but are few next to the stars.
    is_trail = np.abs(center.ellipticity[wider, 0]) > _TRAIL_ELLIPTICITY
    is_trail &= posterior_with_second.sum(axis=1) < star_posterior[second].sum() / 2
    is_better = (with_second > log_posterior[wider]) & ~is_trail
    log_posterior[wider[is_better]] = with_second[is_better]
    star_posterior[wider[is_better]] = posterior_with_second[is_better]
    has_second = np.argmax(log_posterior) in wider[is_better]
    return log_posterior, star_posterior, second if has_second else None


def _classify_sources(
    sources: Sources, shapes: _Shapes, star: Array, shape: Shape
) -> tuple[Array, Array]:
    """Return the star and artifact posteriors of all sources, starting from the `star` posterior
    of a sample. The locus becomes a polynomial of position where there are enough stars."""
    is_measured = np.isfinite(shapes.log_size)
    shapes, points, star = shapes.take(is_measured), sources.points[is_measured], star[is_measured]
    values = np.column_stack([shapes.log_size, shapes.ellipticity.real, shapes.ellipticity.imag])
    scatter, residuals = _LOCUS_SCATTERS[1], np.zeros_like(values)
    for iteration in range(_TREND_ITERATIONS):
        variance = shapes.error**2 + scatter**2
        weights = star / (variance + np.sum(residuals**2, axis=1) / _STUDENT_DOF)
        star_count = np.sum(star * (shapes.error < 2 * _LOCUS_SCATTERS[1]))
        order = sum(star_count >= _STARS_PER_TREND_TERM * len(list_exponents(n)) for n in (1, 2))
        terms = evaluate_monomials(points[:, 0], points[:, 1], shape, order)
        weighted = terms.T * weights
        trend = terms @ np.linalg.lstsq(weighted @ terms, weighted @ values)[0]
        residuals = values - trend
        is_precise = (star > 0.5) & (shapes.error < _LOCUS_SCATTERS[1] / 2)
        if is_precise.sum() >= _STARS_PER_TREND_TERM:
            scatter = max(compute_mad_sigma(residuals[is_precise, 0]), _LOCUS_SCATTERS[0])
        variance = shapes.error**2 + scatter**2
        locus = trend[None, :, 0], trend[None, :, 1] + 1j * trend[None, :, 2], variance[None]
        posteriors = _fit_mixture(shapes, locus, _compute_star_density(shapes, *locus), 0.0)[1]
        star, previous = posteriors[0, 0], star
        if iteration and np.abs(star - previous).sum() < _TREND_TOLERANCE * star.sum():
            break
    result = np.zeros((2, len(sources)))
    # An outlier that is wider than the stars is a blend or a trail, not a detector artifact.
    result[:, is_measured] = star, posteriors[2, 0] * (residuals[:, 0] < 0)
    return result[0], result[1]
