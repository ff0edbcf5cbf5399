"""Fast rendering of a survey's new frame and reference, without GalSim.

Sources are drawn on a grid of half pixels and convolved by FFT, with periodic boundaries.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy.fft

from dia_tools.core.table import Table
from dia_tools.simulate.population import draw_log_uniform

MARGIN = 12  # pixels that are cropped on each side, where sources wrap around
_OVERSAMPLING = 2


@dataclass(frozen=True)
class Seeing:
    """An elliptical Moffat PSF with a comatic tail and diffraction spikes."""

    fwhm: float  # pixels, before integration over the pixel
    beta: float
    shear: complex
    coma: complex  # the modulus is the flux fraction in the tail, and the phase its direction
    spikes: complex  # likewise

    @classmethod
    def draw(cls, rng, fwhm, asymmetry):
        """Return a random PSF; `asymmetry` is 1 for an exposure and smaller for a stack."""
        coma, spikes = np.exp(2j * np.pi * rng.random(2)) * (rng.random(2) < 0.5)
        shear = asymmetry * draw_complex(rng, rng.choice([0.03, 0.1], p=[0.7, 0.3]))
        beta = draw_log_uniform(rng, 2.2, 6)
        return cls(fwhm, beta, shear, coma * asymmetry * rng.uniform(0, 0.2), spikes * 0.02)

    def perturb(self, rng, error):
        """Return a PSF whose size and shear differ by the relative `error`."""
        return replace(
            self,
            fwhm=self.fwhm * rng.lognormal(0, error),
            beta=self.beta * rng.lognormal(0, 2 * error),
            shear=self.shear + draw_complex(rng, error / 2),
            coma=self.coma + draw_complex(rng, error / 2),
        )


def draw_complex(rng, sigma, count=None):
    return rng.normal(0, sigma, count) + 1j * rng.normal(0, sigma, count)


def apply_shear(offsets, shear):
    return (offsets - shear * offsets.conj()) / np.sqrt(1 - min(abs(shear), 0.9) ** 2)


class Renderer:
    """Renders frames of `size` pixels per axis, including the margins."""

    def __init__(self, size):
        self.size, self.length = size, _OVERSAMPLING * size
        steps = scipy.fft.fftfreq(self.length, 1 / size).astype("f4")
        self.offsets = steps + 1j * steps[:, None]
        self.kx = 2 * np.pi * scipy.fft.rfftfreq(self.length, 1 / _OVERSAMPLING).astype("f4")
        self.ky = 2 * np.pi * scipy.fft.fftfreq(self.length, 1 / _OVERSAMPLING).astype("f4")

    def transform_psf(self, seeing):
        """Return the transfer function of `seeing` and of the pixel."""
        radii = np.abs(apply_shear(self.offsets, np.complex64(seeing.shear))) / float(seeing.fwhm)
        beta = float(seeing.beta)
        profile = (1 + 4 * (2 ** (1 / beta) - 1) * radii**2) ** -beta
        spectrum = scipy.fft.rfft2(profile / profile.sum())
        k = self.kx - 1j * self.ky[:, None]
        if fraction := abs(seeing.coma):
            phase = (k * np.complex64(0.7 * seeing.fwhm * seeing.coma / fraction)).real
            tail = np.exp(-1j * phase - np.abs(k * float(seeing.fwhm)) ** 2 / 16)
            spectrum *= (1 - fraction + fraction * tail) * np.exp(1j * fraction * phase)
        if fraction := abs(seeing.spikes):
            rotated = 8 * k * np.complex64(seeing.spikes / fraction)
            vanes = np.exp(-np.abs(rotated.real)) + np.exp(-np.abs(rotated.imag))
            spectrum *= 1 - fraction + fraction * vanes / 2
        return spectrum * np.sinc(self.kx / (2 * np.pi)) * np.sinc(self.ky / (2 * np.pi))[:, None]

    def transform_points(self, positions, flux):
        """Return the spectrum of point sources at the complex `positions`."""
        rows = np.exp(-1j * np.outer(self.ky, positions.imag).astype("f4")) * flux.astype("f4")
        return rows @ np.exp(-1j * np.outer(positions.real, self.kx).astype("f4"))

    def transform_galaxies(self, galaxies):
        """Return the spectrum of `galaxies`, whose transform is (1 + k² radius²)^-index."""
        spectrum = np.zeros((self.length, len(self.kx)), np.complex64)
        k = self.kx + 1j * self.ky[:, None]
        for position, flux, radius, shear, index in zip(*galaxies.columns.values(), strict=True):
            scaled = np.abs(apply_shear(k, np.complex64(shear))) * float(radius)
            center = self.transform_points(np.array([position]), np.array([flux]))
            spectrum += center * (1 + scaled**2) ** -float(index)
        return spectrum

    def sample_pixels(self, spectrum):
        """Return the frame that has the oversampled `spectrum`."""
        image = scipy.fft.irfft2(spectrum, (self.length, self.length))
        return image[::_OVERSAMPLING, ::_OVERSAMPLING] * _OVERSAMPLING**2


def draw_sources(rng, size, fwhm, flux_error):
    """Return random stars, galaxies and changes, in a frame of `size` with the given `flux_error`.

    Positions are complex. The changes have columns position, flux and kind.
    """
    inner_size = size - 2 * MARGIN
    area = (inner_size / (30 * fwhm)) ** 2  # about 1 for an alert's cutout

    def draw_positions(count, margin):
        return rng.uniform(margin, size - margin, (count, 2)) @ [1, 1j]

    star_count = min(rng.poisson(draw_log_uniform(rng, 0.5, 150) * (size / 30 / fwhm) ** 2), 3000)
    # A power law from S/N 1, with a few bright stars.
    star_snr = np.minimum(rng.random(star_count) ** -rng.uniform(1.2, 2.2), 3e3)
    bright_snr = draw_log_uniform(rng, 100, 2e4, rng.poisson(0.6 * area))
    stars = Table(
        {
            "position": np.append(
                draw_positions(star_count, 0), draw_positions(len(bright_snr), MARGIN)
            ),
            "flux": np.append(star_snr, bright_snr) * flux_error,
        }
    )
    kinds = rng.choice(
        ["variable", "host", "core", "hostless", "fading"],
        1 + rng.poisson(inner_size**2 / 3500),
        p=[0.45, 0.17, 0.1, 0.22, 0.06],
    )
    positions = draw_positions(len(kinds), MARGIN + min(2 * fwhm, inner_size / 3))
    snr = draw_log_uniform(rng, 4.5, rng.choice([40, 400], len(kinds)), len(kinds))
    is_variable, has_host = kinds == "variable", np.isin(kinds, ["host", "core"])
    # A transient that was in the reference has the negative sign.
    is_negative = rng.random(len(kinds)) < np.select([is_variable, has_host], [0.5, 0.2], 0)
    flux = np.where(is_negative | (kinds == "fading"), -1, 1) * snr * flux_error
    changes = Table({"position": positions, "flux": flux, "kind": kinds.astype(object)})
    static_flux = np.abs(flux[is_variable]) / draw_log_uniform(rng, 0.05, 4, is_variable.sum())
    variables = Table({"position": positions[is_variable], "flux": static_flux})

    host_count = has_host.sum()
    count = host_count + min(rng.poisson(draw_log_uniform(rng, 0.3, 6) * area), 12)
    is_host = np.arange(count) < host_count
    radius = fwhm * draw_log_uniform(rng, 0.12, np.where(is_host, 3, 1), count)
    offsets = draw_complex(rng, 1.5, host_count) * radius[:host_count] * (kinds[has_host] == "host")
    galaxy_snr = draw_log_uniform(rng, 3, np.where(is_host, 600, 100), count)
    galaxies = {
        "position": np.append(positions[has_host] + offsets, draw_positions(count - host_count, 0)),
        "flux": galaxy_snr * flux_error * (1 + radius / fwhm) ** 2,
        "radius": radius,
        "shear": rng.uniform(0, 0.5, count) * np.exp(2j * np.pi * rng.random(count)),
        "index": rng.uniform(0.6, 1.5, count),  # 1.5 is an exponential disk; less has a bulge
    }
    return Table.concatenate([stars, variables]), Table(galaxies), changes
