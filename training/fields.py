"""Random simulation parameters that span many instruments and observing conditions."""

from dataclasses import replace

import numpy as np

from dia_tools.core.table import Table
from dia_tools.simulate import Config, simulate_pair
from dia_tools.simulate.exposure import compute_ideal_flux_error, plan_exposure
from dia_tools.simulate.population import draw_log_uniform
from dia_tools.simulate.render import draw_sources
from training.conditions import (
    compute_min_variation,
    draw_condition_parameters,
    draw_population,
    scale_event_counts,
    select_conditions,
)


def draw_random_config(rng):
    """Return a Config with a random instrument, field, artifacts and observing conditions."""

    def draw_optional(probability, value):
        return value if rng.random() < probability else type(value)(0)

    def draw_count(probability, low, high):
        return draw_optional(probability, round(draw_log_uniform(rng, low, high)))

    condition_rng = rng.spawn(1)[0]
    conditions = select_conditions(condition_rng)
    is_dark = "dark_sky" in conditions
    low, high = (1.1, 1.5) if "undersampled" in conditions else (1.5, 9)
    low, high = (9, 20) if "wide_seeing" in conditions else (low, high)
    fwhm = draw_log_uniform(rng, low, high)
    ref_fwhm = np.clip(fwhm * rng.lognormal(-0.05, 0.3), min(low, 1.5), max(high, 9))
    overrides = draw_condition_parameters(condition_rng, conditions, fwhm)
    plate_scale = max(draw_log_uniform(rng, 0.5, 4) / fwhm, 0.05)
    sky_mag = 26.0 if is_dark else 20.0
    base = Config(
        aperture=2.5,
        plate_scale=plate_scale,
        exposure=1.0,
        ref_sky=sky_mag,
        new_sky=sky_mag,
        ref_seeing=ref_fwhm * plate_scale,
        new_seeing=fwhm * plate_scale,
        saturation=1e9,
        **overrides,
    )
    max_fwhm = max(plan_exposure(base, is_new).optics.fwhm for is_new in (False, True))
    sky = draw_log_uniform(rng, *((0.1, 1) if is_dark else (30, 8000)))
    exposure_time = sky / plan_exposure(base, True).sky
    ref_depth = draw_log_uniform(rng, 0.3, 10) if rng.random() < 0.6 else 1.0
    new = plan_exposure(replace(base, exposure=max(exposure_time, 0.1)), True)
    limiting_mag = new.zero_point - 2.5 * np.log10(5 * 2.5 * max_fwhm * new.noise)
    crowding = rng.choice(3, p=[0.2, 0.55, 0.25])
    # Cost increases with area and star count, but the number of labeled sources does not.
    size = int(max(np.clip((75, 70, 50)[crowding] * max_fwhm, 208, 384), 30 * max_fwhm))
    relative_area = (size / max_fwhm / 100) ** 2  # 1 for ten thousand resolution elements
    stars = draw_log_uniform(rng, *[(15, 50), (50, 600), (600, 4000)][crowding]) * relative_area
    gain = draw_log_uniform(rng, *((1, 1) if is_dark else (0.5, 5)))
    full_well = new.sky * max(ref_depth, 1) * 1.5 + new.noise * draw_log_uniform(rng, 300, 8000)
    config = replace(
        base,
        seed=int(rng.integers(2**62)),
        size=size,
        exposure=new.exposure_time,
        ref_exposure=np.clip(new.exposure_time * ref_depth, 0.1, 1e5),
        transparency=rng.uniform(0.6, 1.1),
        gain=gain,
        saturation=max(full_well / gain, 100),
        stars=max(round(stars), 15),
        star_slope=rng.uniform(0.12, 0.3) if crowding < 2 else rng.uniform(0.2, 0.4),
        brightest_star=max(limiting_mag - rng.uniform(6, 11 if crowding < 2 else 9), 0),
        faintest_star=limiting_mag + rng.uniform(-1.5, 0.5),
        galaxies=round(draw_log_uniform(rng, 3, 100) * relative_area),
        faintest_galaxy=float(np.clip(limiting_mag, 16, 25)),
        bright_galaxies=draw_count(0.3, 1, 3),
        faintest_host=float(np.clip(limiting_mag - 1.5, 16, 24)),
        min_host_contrast=-3.0,
        max_host_distance=3.0,
        transients=draw_count(0.8, 3, 14),
        core_transients=draw_count(0.8, 2, 10),
        hostless=draw_count(0.9, 3, 14),
        bright_transients=draw_count(0.6, 1, 4),
        fading=draw_count(0.9, 3, 16),
        variables=draw_count(0.9, 3, 16),
        asteroids=draw_count(0.5, 1, 4),
        min_snr=4.0,
        max_snr=200.0,
        shift_x=rng.uniform(-15, 15),
        shift_y=rng.uniform(-15, 15),
        rotation=rng.normal(0, 0.5) if rng.random() < 0.8 else rng.uniform(-180, 180),
        distortion=draw_optional(0.2, rng.uniform(-1.5, 1.5)),
        moffat_beta=rng.choice([None, None, 2.5, 3.5]),  # GalSim has closed forms for these
        ref_ellipticity=draw_optional(0.7, rng.uniform(0, 0.25)),
        new_ellipticity=draw_optional(0.7, rng.uniform(0, 0.35)),
        ref_psf_variation=draw_optional(0.3, rng.uniform(0, 0.2)),
        new_psf_variation=draw_optional(0.4, rng.uniform(0, 0.3)),
        trail=draw_optional(0.2, fwhm * rng.uniform(0.3, 1.5)),
        coma=draw_optional(0.2, rng.uniform(0, 0.25)),
        spikes=draw_optional(0.7, draw_log_uniform(rng, 0.005, 0.06)),
        spike_angle=rng.uniform(0, 90),
        spike_rotation=draw_optional(0.4, rng.uniform(0, 45)),
        sky_gradient=draw_optional(0.4, rng.uniform(0, 0.1)),
        vignetting=draw_optional(0.3, rng.uniform(0, 0.3)),
        cosmic_rays=draw_count(0.8, 3, 50),
        hot_pixels=draw_count(0.6, 5, 100),
        bad_columns=draw_count(0.4, 1, 4),
        bleeds=rng.random() < 0.7,
        satellites=draw_count(0.15, 1, 1.4),
        ghosts=draw_count(0.2, 1, 3),
        jitter=draw_optional(0.4, fwhm * draw_log_uniform(rng, 0.003, 0.04)),
        flux_scatter=draw_optional(0.4, draw_log_uniform(rng, 0.002, 0.015)),
        ref_correlation=draw_optional(0.3, rng.uniform(0.1, 0.6)),
        new_correlation=draw_optional(0.3, rng.uniform(0.1, 0.6)),
    )
    # The event counts above suit frames of at least 50 × 50 resolution elements.
    config = scale_event_counts(replace(config, **overrides), min(4 * relative_area, 1))
    config = draw_population(condition_rng, config)
    return config.remove_misalignment() if rng.random() < 0.25 else config


def draw_rich_config(rng):
    """Return a random Config with up to three times as many transients, at little extra cost."""
    config, factor = draw_random_config(rng), rng.uniform(1, 3)
    names = ("transients", "core_transients", "hostless", "fading")
    return replace(config, **{name: round(factor * getattr(config, name)) for name in names})


def draw_cosmic_ray_config(rng):
    """Return a random Config with FWHM under 2.6 pixels and enough cosmic rays to evade masks."""
    while True:
        config = draw_random_config(rng)
        if min(config.new_seeing, config.ref_seeing) < 2.6 * config.plate_scale:
            return replace(config, cosmic_rays=150)


def draw_extreme_source_config(rng):
    """Return a random Config with heavily saturated transients and low-amplitude variables."""
    config = draw_random_config(rng)
    return replace(
        config,
        bright_transients=4,
        max_overexposure=300.0,
        variables=min(config.stars // 8, 30),
        variable_rank=None,
        min_variation=compute_min_variation(config, 0.02),
        max_variation=1.5,
    )


def simulate_random_field(rng, draw_config=draw_random_config):
    """Return a simulation of `draw_config(rng)`, with added sources of atypical shape."""
    simulation = simulate_pair(draw_config(rng))
    return _add_atypical_sources(simulation, rng)


def _add_atypical_sources(simulation, rng):
    """Return `simulation` with five sources of mismatched PSF and two slow asteroids.

    Color changes the width of a real source, and motion trails it. The asteroids move by 0.5 to
    1.5 FWHM, less than those of `Config.asteroids`.
    """
    config, new, ref = simulation.config, simulation.new_exposure, simulation.ref_exposure
    fwhm = max(new.optics.fwhm, ref.optics.fwhm)
    x, y = rng.uniform(0.15, 0.85, (2, 7)) * config.size
    step = rng.uniform(0.5, 1.5, 2) * fwhm * np.exp(2j * np.pi * rng.random(2))
    x, y = np.append(x, x[-2:] + step.real), np.append(y, y[-2:] + step.imag)
    snr = draw_log_uniform(rng, 6, 400, 9)
    flux = snr * compute_ideal_flux_error(ref, new, x, y)
    flux[-2:] = flux[-4:-2]
    in_new = np.array([1, 1, 1, 0, 0, 1, 1, 0, 0], bool)
    is_mismatched = np.arange(9) < 5

    frames = {}
    for name, exposure, rows in (("new", new, in_new), ("ref", ref, ~in_new)):
        positions = np.array((x, y) if exposure.is_new else simulation.new_to_ref(x, y))
        electrons = (
            flux
            * exposure.compute_electrons(new.zero_point)
            * exposure.compute_throughput(*positions)
        )
        mismatched_optics = replace(
            exposure.optics,
            seeing=exposure.optics.seeing * rng.uniform(0.92, 1.1),
            trail=max(exposure.optics.trail, rng.uniform(0, 1) * exposure.optics.fwhm),
        )
        image = np.zeros(exposure.pointing.shape, np.float32)
        for optics, selected in (
            (mismatched_optics, rows & is_mismatched),
            (exposure.optics, rows & ~is_mismatched),
        ):
            draw_sources(
                image, optics, *positions[:, selected], electrons[selected], exposure.noise
            )
        frame = getattr(simulation, name)
        counts = frame.pixels + rng.poisson(image.clip(0)) / config.gain
        frames[name] = replace(frame, pixels=counts.clip(None, config.saturation).astype("f4"))
    added_truth = {
        "x": x,
        "y": y,
        "flux": np.where(in_new, 1, -1) * flux * new.compute_throughput(x, y) / config.gain,
        "snr_ideal": snr,
        "saturated": np.zeros(9),
        "kind": np.where(is_mismatched, "mismatched_psf", "slow_asteroid").astype(object),
    }
    truth = Table.concatenate([Table(added_truth), simulation.truth])
    return replace(simulation, truth=truth, **frames)
