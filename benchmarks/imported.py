"""Classifier metrics on differences from other programs, converted as by dia-import."""

import subprocess
from functools import cache

import numpy as np

from benchmarks.pipe import read_pipe_table
from dia_tools.core.table import Table
from dia_tools.detect import detect
from dia_tools.detect.photometry import measure_psf_fluxes
from dia_tools.external import ExternalDifference, import_difference
from dia_tools.external.files import read_external_frame
from dia_tools.io.tables import get_numbers, get_texts, read_table
from dia_tools.learn.features import add_features
from dia_tools.learn.files import read_model

MIN_SNR = 7
ZTF_CENTER, ZTF_MATCH_RADIUS = 31, 3  # pixels
HOTPANTS_COMMAND = (
    "hotpants -inim new.fits -tmplim ref.fits -tu 55000 -iu 55000 -tg 1 -ig 1 -tr 5 -ir 5 -n i -v 0"
)


def read_ztf_alerts(data):
    """Return the table of ZTF alerts of S/N ≥ MIN_SNR, with a boolean `label`."""
    table = read_table(data / "alerts/ztf.csv")
    columns = {name: get_numbers(table, name) for name in ("flux", "snr", "fwhm")}
    columns |= {"name": get_texts(table, "name"), "label": get_texts(table, "label") == "real"}
    return Table(columns).take(np.abs(columns["snr"]) >= MIN_SNR)


@cache
def detect_ztf_sources(data, with_frames=True):
    """Return each alert's difference, and its candidates at the center with their features."""
    alerts, results = read_ztf_alerts(data), []
    for name, fwhm, snr in zip(alerts["name"], alerts["fwhm"], alerts["snr"], strict=True):
        difference_frame, *frames = (
            read_external_frame(f"{data}/alerts/ztf/{name}.fits.gz[{plane}]")
            for plane in ("DIFF", "SCI", "REF")[: 3 if with_frames else 1]
        )
        difference = import_difference(ExternalDifference(difference_frame, *frames, fwhm=fwhm))
        candidates = detect(difference)
        distance = np.hypot(candidates["x"] - ZTF_CENTER, candidates["y"] - ZTF_CENTER)
        is_source = (distance <= ZTF_MATCH_RADIUS) & (candidates["sign"] * snr > 0)
        results.append((difference, add_features(candidates.take(is_source))))
    return results


def predict_ztf_alerts(data, predict, with_frames=True):
    """Return each alert's highest `predict(difference, candidates)`; 0 without a candidate."""
    sources = detect_ztf_sources(data, with_frames)
    return np.array([predict(*source).max() if len(source[1]) else 0.0 for source in sources])


def format_fraction(is_selected):
    return f"{is_selected.mean():.1%} ({is_selected.sum()} of {len(is_selected)})"


def format_ratios(ratios):
    low, median, high = np.percentile(ratios, [16, 50, 84])
    return f"{median:.3f} (68% within {low:.2f} to {high:.2f}; {len(ratios)} sources)"


def evaluate_ztf_alerts(data, temp_directory):
    alerts, model = read_ztf_alerts(data), read_model()
    for with_frames, title in ((True, "ZTF alerts"), (False, "ZTF alerts without their frames")):
        p_real = predict_ztf_alerts(data, lambda _, table: model.predict(table), with_frames)
        for label, name in ((True, "real"), (False, "bogus")):
            is_accepted = p_real[alerts["label"] == label] > model.threshold
            yield f"{title}, S/N ≥ {MIN_SNR}: {name} accepted", format_fraction(is_accepted)
    sources = zip(detect_ztf_sources(data, True), alerts["flux"], alerts["label"], strict=True)
    ratios = [
        table["flux"][0] / flux for (_, table), flux, label in sources if label and len(table)
    ]
    yield "Flux over ZTF's, real alerts", format_ratios(ratios)


def evaluate_rubin_alerts(data, temp_directory):
    alerts, ratios = read_table(data / "alerts/rubin.csv"), []
    for index, name in enumerate(get_texts(alerts, "name")):
        paths = (f"{data}/alerts/rubin/{name}-{role}.fits.gz" for role in ("diff", "new", "ref"))
        difference, alert = (
            import_difference(ExternalDifference(*map(read_external_frame, paths))),
            alerts.take([index]),
        )
        position = difference.meta.wcs.to_pixels(alert["ra"], alert["dec"])
        ratios += list(measure_psf_fluxes(difference, *position).flux / alert["flux"])
    yield "Flux over Rubin's, at the alert's position", format_ratios(ratios)


def classify_hotpants_difference(directory, temp_directory):
    """Return the classified candidates in HOTPANTS's own difference of the pair in `directory`."""
    path = temp_directory / f"{directory.name}.fits"
    command = [*HOTPANTS_COMMAND.split(), "-outim", path]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    stage = ["import", path, "--new", "new.fits", "--ref", "ref.fits"]
    return read_pipe_table(directory, stage, ["detect"], ["features"], ["classify"])


def evaluate_network(data, temp_directory):
    """Compare trees and a network, both trained on the same simulated cutouts."""
    from sklearn.metrics import roc_auc_score

    from benchmarks import network
    from dia_tools.learn.training import compute_threshold, fit_model
    from training import examples
    from training.build_model import SETTINGS

    training, test = (
        examples.collect_examples(network.generate_stamp_examples, stream, count)
        for stream, count in (
            (examples.CUTOUT_STREAM, network.TRAINING_FIELD_COUNT),
            (examples.SURVEY_TEST_STREAM, network.TEST_FIELD_COUNT),
        )
    )
    test, is_real = test.take(np.abs(test["snr"]) >= MIN_SNR), read_ztf_alerts(data)["label"]
    weights = network.train_network(training["stamps"], training["label"])
    predictors = {
        "Trees": fit_model(training, training["label"], SETTINGS)[0].predict,
        "Network": lambda table: network.predict_network(weights, table["stamps"]),
    }
    for name, predict in predictors.items():
        p_real = predict(test)
        is_missed = p_real[test["label"]] <= compute_threshold(p_real[~test["label"]], 0.01)
        yield f"{name}: simulated sources missed at 1% of bogus", format_fraction(is_missed)
        p_real = predict_ztf_alerts(data, lambda *source, f=predict: f(network.add_stamps(*source)))
        yield f"{name}: ZTF area under the ROC curve", f"{roc_auc_score(is_real, p_real):.3f}"
        fractions = (format_fraction(p_real[rows] > 0.5) for rows in (is_real, ~is_real))
        yield f"{name}: ZTF real; bogus accepted", "; ".join(fractions)
