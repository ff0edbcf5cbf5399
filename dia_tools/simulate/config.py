"""The parameters of a simulation. Each field is also an option of dia-simulate."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from dia_tools.core.errors import UsageError

WCS_STATES = ("right", "wrong", "absent")
_MAX_COUNT = 10**5
_MAX_SIZE = 16384  # pixels


def _define(default: Any, low: float | None, high: float | None, help_text: str) -> Any:
    """Return a dataclass field that accepts `low` to `high`; None disables the range check."""
    return field(default=default, metadata={"range": (low, high), "help": help_text})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Simulation parameters. The defaults give a slightly misaligned pair without artifacts."""

    seed: int = _define(0, 0, 2**63, "Random seed")
    size: int = _define(1024, 64, _MAX_SIZE, "Width of the new frame, pixels")
    height: int | None = _define(None, 64, _MAX_SIZE, "Height of the new frame, if not square")
    ra: float = _define(150.0, 0, 360, "Right ascension of the new frame's center, degrees")
    dec: float = _define(-30.0, -90, 90, "Declination of the new frame's center, degrees")

    # Telescope, site and camera
    aperture: float = _define(0.6, 0.05, 10, "Diameter of the primary mirror, m")
    obstruction: float = _define(0.35, 0, 0.8, "Ratio of secondary to primary mirror diameter")
    ref_seeing: float = _define(1.8, 0.1, 30, "Seeing FWHM of the reference, arcsec")
    new_seeing: float = _define(2.4, 0.1, 30, "Seeing FWHM of the new frame, arcsec")
    plate_scale: float = _define(0.7, 0.05, 10, "Pixel scale of the new frame, arcsec")
    exposure: float = _define(120.0, 0.1, 1e5, "Exposure time, s")
    ref_exposure: float | None = _define(None, 0.1, 1e5, "Reference exposure time, if different")
    ref_sky: float = _define(20.0, 10, 30, "Sky of the reference, mag per square arcsec")
    new_sky: float = _define(19.0, 10, 30, "Sky of the new frame, mag per square arcsec")
    transparency: float = _define(1.0, 0.01, 10, "Ratio of new to reference transparency")
    gain: float = _define(1.0, 0.01, 1000, "Electrons per count")
    read_noise: float = _define(5.0, 0, 1000, "Read noise, electrons")
    saturation: float = _define(60000.0, 100, 1e9, "Saturation level, counts")

    # Static sources
    star_density: float = _define(25000.0, 0, 1e7, "Stars per square degree, to --faintest-star")
    star_slope: float = _define(0.3, 0.01, 2, "Slope of the star counts, dex per magnitude")
    stars: int | None = _define(None, 0, 10**7, "Stars in the new frame; overrides the density")
    brightest_star: float = _define(10.0, 0, 30, "Magnitude of the brightest stars")
    faintest_star: float = _define(21.0, 0, 30, "Magnitude of the faintest stars")
    galaxies: int | None = _define(
        None, 0, 10**6, "Galaxies other than hosts; overrides the Schechter function's count"
    )
    faintest_galaxy: float = _define(22.0, 14, 26, "Magnitude of the faintest galaxies")
    bright_galaxies: int = _define(0, 0, 1000, "Additional galaxies of magnitude 12 to 16")

    # Transient, variable and moving sources
    transients: int = _define(40, 0, _MAX_COUNT, "Transients near a host galaxy")
    faintest_host: float = _define(21.0, 14, 26, "Magnitude of the faintest host galaxies")
    min_host_contrast: float = _define(-4.0, -10, 10, "Minimum of transient minus host magnitude")
    max_host_contrast: float = _define(1.0, -10, 10, "Maximum of transient minus host magnitude")
    max_host_distance: float = _define(5.0, 0, 50, "Maximum host offset, half-light radii")
    core_transients: int = _define(0, 0, _MAX_COUNT, "Transients on the core of a bright galaxy")
    hostless: int = _define(0, 0, _MAX_COUNT, "Transients at random positions")
    bright_transients: int = _define(0, 0, _MAX_COUNT, "Transients from S/N 100 to saturated")
    max_overexposure: float = _define(2.0, 1, 1000, "Maximum transient peak, saturation levels")
    fading: int = _define(0, 0, _MAX_COUNT, "Sources present only in the reference")
    variables: int = _define(0, 0, _MAX_COUNT, "Stars that brighten or fade between the frames")
    min_variation: float = _define(0.15, 0.001, 1.5, "Minimum amplitude of variables, mag")
    max_variation: float = _define(1.5, 0.001, 1.5, "Maximum amplitude of variables, mag")
    variable_rank: int | None = _define(
        None, 1, 10**7, "Draw variables only from this many of the brightest unsaturated stars"
    )
    asteroids: int = _define(0, 0, _MAX_COUNT, "Sources that move by 1.5 to 5 FWHM")
    min_snr: float = _define(3.0, 0.1, 1e4, "Minimum S/N of core, hostless, fading, moving sources")
    max_snr: float = _define(100.0, 0.1, 1e4, "Maximum S/N of the sources that --min-snr bounds")

    # Pointing of the reference
    shift_x: float = _define(7.3, -1e5, 1e5, "x offset of the reference, new-frame pixels")
    shift_y: float = _define(-4.6, -1e5, 1e5, "y offset of the reference, new-frame pixels")
    rotation: float = _define(0.4, -360, 360, "Rotation of the reference, degrees")
    flip: bool = _define(False, None, None, "Mirror the reference")
    scale: float = _define(1.0, 0.2, 5, "Ratio of reference to new-frame pixel scale")
    ref_size: int | None = _define(
        None, 16, _MAX_SIZE, "Width of the reference, pixels; by default it spans the new frame"
    )
    distortion: float = _define(0.0, -500, 500, "Radial distortion at a reference corner, pixels")
    wcs: str = _define("right", None, None, "WCS headers: correct, offset in the reference, none")
    wcs_error: float = _define(60.0, 0, 36000, "Offset of the WCS with --wcs wrong, arcsec")

    # PSF shape
    moffat_beta: float | None = _define(
        None, 2, 10, "Moffat index; by default seeing is Kolmogorov"
    )
    ref_ellipticity: float = _define(0.0, 0, 0.7, "1 - b/a of the reference's seeing")
    new_ellipticity: float = _define(0.0, 0, 0.7, "1 - b/a of the new frame's seeing")
    ref_psf_variation: float = _define(0.0, 0, 0.8, "Fractional FWHM range over the reference")
    new_psf_variation: float = _define(0.0, 0, 0.8, "Fractional FWHM range over the new frame")
    trail: float = _define(0.0, 0, 50, "Length of the new frame's tracking error, pixels")
    guiding_jump: float = _define(
        0.0, 0, 50, "Separation of doubled stars in the new frame, pixels"
    )
    jump_fraction: float = _define(0.4, 0, 0.5, "Fraction of the exposure after the guiding jump")
    ref_defocus: float = _define(0.0, 0, 50, "Diameter of the reference's defocus annulus, pixels")
    new_defocus: float = _define(0.0, 0, 50, "Diameter of the new frame's defocus annulus, pixels")
    ref_halo: float = _define(0.0, 0, 0.6, "Fraction of the reference's flux in a wide halo")
    new_halo: float = _define(0.0, 0, 0.6, "Fraction of the new frame's flux in a wide halo")
    halo_radius: float = _define(3.0, 1, 10, "Half-light radius of the halo, seeing FWHM")
    coma: float = _define(0.0, 0, 0.5, "Fraction of the new frame's flux in a comatic tail")
    spikes: float = _define(0.01, 0, 0.2, "Fraction of the flux in diffraction spikes")
    spike_angle: float = _define(45.0, -360, 360, "Angle of the spikes to the x axis, degrees")
    spike_rotation: float = _define(0.0, -360, 360, "Rotation of the new frame's spikes, degrees")

    # Artifacts and systematic errors
    sky_gradient: float = _define(0.0, 0, 1, "Fractional change of the sky across each frame")
    vignetting: float = _define(0.0, 0, 0.9, "Fraction of the flux lost in the corners")
    flux_gradient: float = _define(0.0, 0, 1, "Fractional throughput change across the new frame")
    cloud: float = _define(0.0, 0, 0.95, "Maximum fraction of the new frame's flux lost to cloud")
    cloud_scale: float = _define(1.0, 0.2, 10, "Wavelength of the cloud pattern, frame sizes")
    cosmic_rays: int = _define(0, 0, _MAX_COUNT, "Cosmic rays in each frame")
    hot_pixels: int = _define(0, 0, _MAX_COUNT, "Hot pixels, fixed on the detector")
    artifact_blur: float = _define(0.0, 0, 10, "Blur FWHM of cosmic rays and hot pixels, pixels")
    ref_dips: int = _define(0, 0, _MAX_COUNT, "Negative PSF-shaped features in the reference")
    bad_columns: int = _define(0, 0, 1000, "Dim or hot columns, fixed on the detector")
    bleeds: bool = _define(True, None, None, "Bleed saturated charge along columns")
    satellites: int = _define(0, 0, 100, "Satellite trails in each frame")
    ghosts: int = _define(0, 0, 1000, "Out-of-focus reflections in each frame")
    jitter: float = _define(0.0, 0, 5, "RMS offset of each star between frames, pixels per axis")
    flux_scatter: float = _define(0.0, 0, 0.2, "RMS fractional flux change of each star")
    color_term: float = _define(
        0.0, -0.2, 0.2, "RMS of a skewed per-star log flux ratio; its sign is that of the skew"
    )
    ref_correlation: float = _define(0.0, 0, 0.65, "Adjacent-pixel noise correlation, reference")
    new_correlation: float = _define(0.0, 0, 0.65, "Adjacent-pixel noise correlation, new frame")

    def __post_init__(self) -> None:
        for parameter in fields(self):
            value, (low, high) = getattr(self, parameter.name), parameter.metadata["range"]
            if value is not None and low is not None and not low <= value <= high:
                raise UsageError(f"{parameter.name} is {value}; expected {low:g} to {high:g}")
        if self.wcs not in WCS_STATES:
            raise UsageError(f"wcs is '{self.wcs}'; expected one of {', '.join(WCS_STATES)}")
        for min_name, max_name in (
            ("brightest_star", "faintest_star"),
            ("min_host_contrast", "max_host_contrast"),
            ("min_variation", "max_variation"),
            ("min_snr", "max_snr"),
        ):
            if (low := getattr(self, min_name)) > (high := getattr(self, max_name)):
                raise UsageError(f"{min_name} {low:g} exceeds {max_name} {high:g}")
        if (ref_size := max(self.ref_shape)) > _MAX_SIZE:
            raise UsageError(f"reference size {ref_size} exceeds {_MAX_SIZE} pixels; set ref_size")
        if abs(self.distortion) > 0.05 * ref_size:
            raise UsageError(
                f"distortion {self.distortion:g} exceeds 5% of the reference size {ref_size}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        return self.height or self.size, self.size

    @property
    def ref_shape(self) -> tuple[int, int]:
        width = self.ref_size or round(self.size / self.scale)
        return max(round(self.shape[0] * width / self.size), 1), width

    def remove_misalignment(self) -> Config:
        """Return a copy with the reference on the new frame's pixel grid."""
        return replace(
            self, shift_x=0, shift_y=0, rotation=0, flip=False, scale=1, ref_size=None, distortion=0
        )
