import numpy as np
import pytest

from dia_tools.cli import plot as command
from dia_tools.core.errors import DiaError
from dia_tools.core.table import Table
from dia_tools.plot.figures import KINDS, draw, render_figure
from dia_tools.plot.layout import Options

NAN = np.nan
CURVE = """image_id,id,mjd,filter,flux,flux_err,mag,mag_err,mag_limit,flags
a,SN 1,60000.5,$\\nope$,10,20,,,20.0,0
b,SN 1,60001.5,$\\nope$,1000,20,17.5,0.02,20.1,0
c,SN 1,60002.5,_g,500,20,18.25,0.04,20.2,4
d,SN 1,60003.5,_g,,,,,,1
"""


def make_table(**columns):
    return Table(
        {
            name: np.array(values, object if isinstance(values[0], str) else float)
            for name, values in columns.items()
        }
    )


def get_points(axes, marker):
    """Return the finite points that `axes` draws with `marker`."""
    line_data = [line.get_xydata() for line in axes.lines if line.get_marker() == marker]
    return [tuple(point) for point in np.concatenate(line_data) if np.isfinite(point).all()]


def make_light_curve(**changes):
    columns = {
        "image_id": ["c", "a", "b"],
        "id": [1, 1, 1],
        "mjd": [60000.5, 60001.5, 60002.5],
        "flux": [10, 1000, 500],
        "flux_err": [20, 20, 20],
        "mag": [NAN, 17.5, 18.25],
        "mag_limit": [20, 20.1, 20.2],
    }
    return make_table(**columns | changes)


def make_outcomes(**extra_columns):
    return make_table(
        outcome=["tp", "rejected", "missed", "fp", "tn", "tn"],
        snr=[50, 8, NAN, -4, 4, 6],
        flux=[100, 10, NAN, -1, 1, 1],
        true_flux=[100, 10, 1, NAN, NAN, NAN],
        **extra_columns,
    )


def test_light_curve_calibrated_shows_magnitudes_and_limits():
    (axes,) = draw("lightcurve", make_light_curve()).axes
    assert get_points(axes, "o") == [(1.5, 17.5), (2.5, 18.25)]
    assert get_points(axes, "v") == [(0.5, 20)]
    assert axes.yaxis_inverted() and axes.get_xlabel() == "MJD − 60000"


def test_light_curve_shows_name_band_and_limits_at_threshold():
    curve = make_light_curve(object_name=["SN 1"] * 3, filter=["r"] * 3, min_snr=[3] * 3)
    (axes,) = draw("lightcurve", curve).axes
    assert (axes.get_title(), axes.get_ylabel()) == ("SN 1", "Difference magnitude (r)")
    assert np.allclose(get_points(axes, "v"), [(0.5, 20 + 2.5 * np.log10(5 / 3))])
    assert [text.get_text() for text in axes.get_legend().texts] == ["3σ limit"]


def test_light_curve_folded_shows_total_magnitudes_for_two_cycles():
    totals = {"total_flux": [1010, 2000, 1500], "total_mag": [17.5, 16.7, 17.1]}
    curve = make_light_curve(flux_err_ref=[5] * 3, total_mag_err=[0.02] * 3, **totals)
    (axes,) = draw("lightcurve", curve, Options(period=4)).axes
    cycle = np.array([(0.75, 17.5), (0, 16.7), (0.25, 17.1)])
    assert np.allclose(get_points(axes, "o"), [*cycle, *(cycle + (1, 0))])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Phase (period 4 d)", "Magnitude")


def test_light_curve_fading_source_is_not_drawn_as_limit():
    fading = make_light_curve(flux=[-900, 1000, 500])
    (axes,) = draw("lightcurve", fading).axes
    assert get_points(axes, "o") == [(0.5, -900), (1.5, 1000), (2.5, 500)]
    (axes,) = draw("lightcurve", fading, Options(value="mag")).axes
    assert get_points(axes, "x") == [(0.5, 20)] and not get_points(axes, "v")


@pytest.mark.parametrize("mjd", [[60000.5] * 3, [60000.5, NAN, 60002.5]])
def test_light_curve_without_valid_times_uses_row_order(mjd):
    (axes,) = draw("lightcurve", make_light_curve(mjd=mjd), Options(value="flux")).axes
    assert get_points(axes, "o") == [(1, 10), (2, 1000), (3, 500)]
    assert axes.get_xlabel() == "Epoch"


def test_light_curve_linked_detections_use_panel_per_object_and_one_zero_point():
    linked = make_light_curve(sign=[1] * 3, object_id=[10, 2, 2], zp=[25, 25, 22.5])
    second, tenth = draw("lightcurve", linked, Options(value="flux")).axes
    assert (second.get_title(), tenth.get_title()) == ("object_id 2", "object_id 10")
    assert np.allclose(get_points(second, "o"), [(1.5, 1000), (2.5, 5000)])


def test_significance_counts_both_signs_and_ignores_classification():
    (axes,) = draw("significance", make_outcomes()).axes
    counts = {patch.get_label(): patch.get_data().values.sum() for patch in axes.patches}
    assert counts == {"Artifacts (3)": 3, "Recovered (2)": 2}


def test_residuals_show_median_and_scatter_per_bin():
    count, bias, scatter = 2000, 0.1, 0.05
    true_mags = np.repeat([17.5, 18.5], count)
    measured = true_mags + np.random.default_rng(0).normal(bias, scatter, len(true_mags))
    rows = make_table(outcome=["tp"] * len(true_mags), true_mag=true_mags, mag=measured)
    (axes,) = draw("residuals", rows).axes
    line, _, (bars,) = axes.containers[0]
    assert list(line.get_xdata()) == [17.5, 18.5]
    error = 5 * 1.25 * scatter / np.sqrt(count)  # five standard errors of a median or a MAD
    assert np.allclose(line.get_ydata(), bias, rtol=0, atol=error)
    assert np.allclose([np.ptp(bar[:, 1]) / 2 for bar in bars.get_segments()], scatter, atol=error)


def test_luminosity_shows_totals_and_instrumental_label():
    figure = draw(
        "luminosity", make_outcomes(true_mag=[15, 17.5, 20, NAN, NAN, NAN], mag=[NAN] * 6)
    )
    totals = {axes.get_title(): axes.lines[0].get_ydata()[-1] for axes in figure.axes}
    assert totals == {"Recovered": 2, "Artifacts": 3, "Missed": 1}
    assert figure.axes[0].get_xlabel() == "Instrumental magnitude"


def test_heat_map_sorts_numerically_and_leaves_missing_cells_empty():
    scores = make_table(size=["10", "9", "10"], method=["Z", "Z", "A"], f1=[0.1, 0.2, 0.3])
    axes = draw("heatmap", scores, Options(rows=["size"], columns=["method"])).axes[0]
    np.testing.assert_equal(axes.images[0].get_array().filled(NAN), [[0.2, NAN], [0.1, 0.3]])
    assert [label.get_text() for label in axes.get_xticklabels()] == ["Z", "A"]
    by_default = draw("heatmap", scores).axes[0]
    assert (by_default.get_ylabel(), by_default.get_xlabel()) == ("size", "method")


def test_learning_excludes_real_frames_from_boxes():
    scores = make_table(
        dataset=["simulated"] * 4 + ["real"],
        classifier=["none", "rf", "rf", "rf", "rf"],
        f1=[0.1, 0.6, 0.7, 0.8, 0.3],
        f1_unclassified=[0.1, 0.4, 0.5, 0.6, 0.05],
    )
    (axes,) = draw("learning", scores).axes
    levels = {line.get_label(): line.get_ydata()[0] for line in axes.lines if len(line.get_ydata())}
    box = axes.patches[0].get_path().vertices[:, 1]
    assert (box.min(), box.max()) == pytest.approx((0.65, 0.75))
    assert levels["before learning: median"] == 0.5
    assert levels["real frames, after learning"] == 0.3
    assert levels["real frames, before learning"] == 0.05


def test_importances_show_90_percent_of_selected_importance():
    ranked = make_table(
        feature=list("abcde"), importance=[1, 60, 99, 35, 4], selected=[1, 1, 0, 1, 1]
    )
    (axes,) = draw("importances", ranked).axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["b", "d"]
    assert [bar.get_height() for bar in axes.patches] == [0.6, 0.35]


def test_curves_are_grouped_by_score_keys():
    common = {"method": ["Z", "Z", "A"], "recall": [0.2, 0.9, 0.5]}
    bins = make_table(bin_low=[19, 18, 18], bin_high=[20, 19, 19], **common)
    first, second = draw("completeness", bins).axes[0].lines
    assert first.get_xydata().tolist() == [[18.5, 0.9], [19.5, 0.2]] and second.get_label() == "A"
    sweep = make_table(cut=[0.9, 0.1, 0.1], precision=[1, 0.9, 0.5], f1=[0.33, 0.9, 0.5], **common)
    first, _ = draw("precision-recall", sweep).axes[0].lines
    assert first.get_xydata().tolist() == [[0.9, 0.9], [0.2, 1]]
    assert first.get_label() == "Z: F1 0.900 at cut 0.1"


@pytest.mark.parametrize(
    ("kind", "rows", "options", "cause"),
    [
        ("significance", make_light_curve(), Options(), "dia-score --list"),
        ("lightcurve", make_light_curve(sign=[1] * 3), Options(), "dia-group"),
        ("lightcurve", make_table(flux=[1]), Options(value="mag"), "dia-calibrate"),
        ("lightcurve", make_table(id=range(99), flux=range(99)), Options(), "--where id="),
        (
            "heatmap",
            make_table(a=[1, 1], f1=[1, 0]),
            Options(rows=["a"], columns=["a"]),
            "one cell",
        ),
        (
            "completeness",
            make_table(bin_low=[1, 1], bin_high=[2, 2], recall=[0, 1]),
            Options(),
            "--by",
        ),
    ],
)
def test_draw_invalid_table_raises_error(kind, rows, options, cause):
    with pytest.raises(DiaError, match=cause):
        draw(kind, rows, options)


def test_draw_empty_table_shows_placeholder():
    assert tuple(KINDS) == command.KINDS
    for kind, plot_kind in KINDS.items():
        figure = draw(kind, Table({name: np.empty(0) for name in plot_kind.required_columns}))
        assert figure.axes[0].texts[0].get_text() == "Nothing to draw"


def test_render_figure_pdf_has_no_timestamp():
    content = render_figure(draw("lightcurve", make_light_curve()), "pdf")
    assert content.startswith(b"%PDF") and b"CreationDate" not in content


def test_plot_command_escapes_mathtext_and_ignores_matplotlibrc(shell, tmp_path):
    (tmp_path / "curve.csv").write_text(CURVE)
    piped = shell(r"dia-plot lightcurve --title '$\bad$' < curve.csv").stdout
    (tmp_path / "matplotlibrc").write_text("text.usetex: True\nsavefig.facecolor: red\n")
    shell(r"dia-plot lightcurve curve.csv --where 'id=SN 1' --title '$\bad$' -o curve.png")
    assert piped.startswith(b"\x89PNG") and piped == (tmp_path / "curve.png").read_bytes()


def test_plot_command_failure_writes_no_file(shell, tmp_path):
    (tmp_path / "curve.csv").write_text(CURVE)
    assert ".png or .pdf" in shell("dia-plot lightcurve curve.csv -o a.jpg", status=2).stderr
    process = shell("dia-plot lightcurve curve.csv --where filter=z -o a.png", status=1)
    assert "no row has filter=z" in process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["curve.csv"]
