"""Random observing conditions and source populations that modify a typical training field."""

from dataclasses import replace

import numpy as np

from dia_tools.simulate.population import draw_log_uniform

CONDITION_PROBABILITY = 0.45
SECOND_CONDITION_PROBABILITY = 0.3
SPARSE_PROBABILITY = 0.15
LOW_AMPLITUDE_PROBABILITY = 0.2
# Relative frequencies. Wide seeing is rare because it needs large frames and kernels.
CONDITION_WEIGHTS = {
    "defocus": 5,
    "guiding_jump": 3,
    "halo": 3,
    "long_trail": 2,
    "wide_seeing": 1,
    "undersampled": 2,
    "cloud": 3,
    "flux_gradient": 2,
    "color_term": 4,
    "dark_sky": 4,
    "blurred_artifacts": 3,
    "ref_dips": 3,
}
_MIN_VARIATION_SNR = 6  # amplitude / scatter of static stars, below which the label is ambiguous


def select_conditions(rng):
    """Return zero, one or two random keys of CONDITION_WEIGHTS."""
    if rng.random() >= CONDITION_PROBABILITY:
        return []
    weights = np.array(list(CONDITION_WEIGHTS.values()))
    count = 1 + (rng.random() < SECOND_CONDITION_PROBABILITY)
    return rng.choice(list(CONDITION_WEIGHTS), count, False, weights / weights.sum()).tolist()


def draw_condition_parameters(rng, conditions, fwhm):
    """Return the Config fields that produce `conditions` at a seeing of `fwhm` pixels.

    The caller draws the seeing and the sky level, because the other parameters scale with them.
    """
    role = rng.choice(["new", "ref"], p=[0.8, 0.2])
    parameters = {
        "defocus": {f"{role}_defocus": min(fwhm * rng.uniform(1.5, 5), 18)},
        "guiding_jump": {
            "guiding_jump": min(fwhm * rng.uniform(0.8, 3), 15),
            "jump_fraction": rng.uniform(0.15, 0.5),
        },
        "halo": {f"{role}_halo": rng.uniform(0.1, 0.4), "halo_radius": rng.uniform(1.5, 5)},
        "long_trail": {"trail": min(fwhm * rng.uniform(2, 8), 25)},
        "cloud": {"cloud": rng.uniform(0.1, 0.6), "cloud_scale": draw_log_uniform(rng, 0.8, 3)},
        "flux_gradient": {"flux_gradient": rng.uniform(0.05, 0.4)},
        "color_term": {"color_term": rng.choice([-1, 1]) * rng.uniform(0.02, 0.07)},
        # A photon-counting detector: smoothing or a gain above 1 would round single counts away.
        "dark_sky": {"read_noise": 0.0, "ref_correlation": 0.0, "new_correlation": 0.0},
        # Blurred to the width of a star, an artifact could not be labeled by its shape.
        "blurred_artifacts": {
            "artifact_blur": min(fwhm * rng.uniform(0.25, 0.6), 3),
            "cosmic_rays": int(rng.integers(10, 50)),
            "hot_pixels": int(rng.integers(10, 100)),
        },
        "ref_dips": {"ref_dips": int(rng.integers(4, 16))},
    }
    return {key: value for name in conditions for key, value in parameters.get(name, {}).items()}


def draw_population(rng, config):
    """Return `config`, at random with only 10 to 40 stars or with low-amplitude variables."""
    if rng.random() < SPARSE_PROBABILITY:
        star_count = int(rng.integers(10, 41))
        config = replace(
            scale_event_counts(config, star_count / 80),
            stars=star_count,
            galaxies=min(config.galaxies, star_count // 2),
            faintest_star=config.faintest_star - 1.5,  # so that most are detectable in both frames
        )
    if rng.random() < LOW_AMPLITUDE_PROBABILITY and not config.color_term:
        # Changes of 5% to 40% (0.053 to 0.365 mag) that are 10 to 100 times the stellar scatter.
        scatter = draw_log_uniform(rng, 0.001, 0.02)
        variable_count = min(int(rng.integers(2, 9)), config.stars // 8)
        return replace(
            config,
            flux_scatter=scatter,
            variables=variable_count,
            variable_rank=3 * variable_count,
            min_variation=max(0.053, 10 * scatter),
            max_variation=min(0.365, 100 * scatter),
        )
    return replace(config, min_variation=compute_min_variation(config, config.min_variation))


def compute_min_variation(config, floor):
    """Return the smallest amplitude of at least `floor` mag that exceeds the stellar scatter."""
    return max(floor, _MIN_VARIATION_SNR * np.hypot(config.flux_scatter, config.color_term))


def scale_event_counts(config, factor):
    """Return `config` with the counts of transients and variables multiplied by `factor`."""
    names = ("transients", "core_transients", "hostless", "fading", "variables", "asteroids")
    return replace(config, **{name: round(factor * getattr(config, name)) for name in names})
