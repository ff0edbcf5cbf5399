"""Truth table columns, besides image_id, x, y, ra, dec, mjd, flux and mag of candidates."""

from dia_tools.core.columns.column import Column

TITLE = "Truth"
COLUMNS = (
    Column("snr_ideal", "σ", ".2f", "|flux| over the optimal error from both frames' sky noise"),
    Column("saturated", "", "d", "1 if a pixel within two FWHM is saturated in either frame"),
    Column("kind", "", "s", "host, core, hostless, bright, fading, variable or asteroid"),
    Column("source", "", "d", "Number of the source, the same at every epoch"),
    Column("host_distance", "half-light radii", ".3f", "Distance from the host's centre"),
    Column("host_mag", "mag", ".3f", "The host's total magnitude"),
    Column("host_radius", "arcsec", ".3f", "The host's half-light radius"),
    Column("host_redshift", "", ".3f", "The host's redshift"),
    Column("host_bulge_share", "", ".3f", "Fraction of the host's flux in its bulge"),
    Column("host_axis_ratio", "", ".3f", "The host's minor axis over its major axis"),
    Column("aperture", "m", ".4g", "Diameter of the simulated telescope"),
    Column("exposure_time", "s", ".6g", "Exposure time of the simulated new frame"),
    Column("plate_scale", "arcsec/px", ".4g", "Pixel size of the simulated new frame"),
    Column("ref_seeing", "arcsec", ".4g", "Seeing FWHM of the simulated reference"),
    Column("new_seeing", "arcsec", ".4g", "Seeing FWHM of the simulated new frame"),
    Column("ref_sky_mag", "mag/arcsec²", ".4g", "Sky of the simulated reference"),
    Column("new_sky_mag", "mag/arcsec²", ".4g", "Sky of the simulated new frame"),
    Column("star_density", "1/deg²", ".7g", "Density of all simulated stars"),
    Column("star_slope", "dex/mag", ".4g", "Slope of the simulated star counts"),
)
