"""Columns that dia-rank appends, besides mag_rate and mag_rate_err of the series."""

from dia_tools.core.columns.column import Column

TITLE = "Ranking"
COLUMNS = (
    Column(
        "object_rank", "", "d", "The object's position in the order, from 1; shared by its rows"
    ),
    Column("rank_score", "dex", ".3f", "Approximate log10 odds of being a kilonova counterpart"),
    Column(
        "veto_reason",
        "",
        "s",
        "catalog, asteroid, moving, before_trigger or no_detection; or empty",
    ),
    Column("veto_name", "", "s", "The vetoing star or asteroid: its name, or else its row number"),
    Column("veto_separation", "arcsec", ".2f", "Distance to that source"),
    Column("credible_level", "", ".5f", "Probability in the smallest region that has the object"),
    Column("map_density", "deg-2", ".4g", "The sky map's probability density at the object"),
    Column("map_mpc", "Mpc", ".5g", "Mean luminosity distance of the map in that direction"),
    Column("map_mpc_err", "Mpc", ".4g", "Its standard deviation"),
    Column("host_name", "", "s", "The galaxy of lowest host_chance: its name, or its row number"),
    Column("host_offset", "arcsec", ".2f", "Angular distance to the host"),
    Column("host_offset_kpc", "kpc", ".4g", "Projected physical distance to the host"),
    Column("host_chance", "", ".3g", "Probability of as bright a galaxy as near by chance"),
    Column("host_mpc", "Mpc", ".5g", "The host's luminosity distance"),
    Column("host_mpc_err", "Mpc", ".4g", "Its 1σ error, including peculiar motion"),
    Column("distance_sigma", "σ", ".2f", "host_mpc - map_mpc, over their errors in quadrature"),
    Column("abs_mag", "mag", ".2f", "The brightest detection at host_mpc, or else at map_mpc"),
    Column("days_since_trigger", "d", ".4f", "Time of the first detection minus the trigger's"),
)
