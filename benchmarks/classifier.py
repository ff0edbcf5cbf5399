"""Classifier metrics: `python -m benchmarks.classifier [PART...]`.

Frames are processed by the commands with default options. Real frames come from DIA_TEST_DATA.
"""

import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import imported
from benchmarks.injection import evaluate_injection_realism, evaluate_injection_training
from benchmarks.pairs import PAIR_NAMES
from benchmarks.pipe import run_classifier_pipe, run_pipe
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map
from dia_tools.io.tables import read_table
from dia_tools.learn.files import read_model
from dia_tools.learn.training import compute_threshold
from dia_tools.score.matching import match_truth

VARIANT_OPTIONS = (
    "",
    "--ref-seeing 2.6 --new-seeing 1.9 --rotation 25",
    "--star-density 150000 --shift-x -40",
    "--ref-seeing 1.2 --new-seeing 1.4 --rotation 90",
    "--new-psf-variation 0.25 --distortion 2",
    "--ref-seeing 3 --new-seeing 4 --ref-exposure 400 --flip",
)
FIRST_SEED = 7100
TEST_FIELD_COUNT, AUGMENTED_FIELD_COUNT = 40, 80  # the first is per set of seeds
RELIABILITY_EDGES = 0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1
RELIABILITY_FIGURE = Path(__file__).parent.parent / "docs/images/reliability.png"


def format_mask_arguments(role, stem):
    image, weight, mask = (f"decam_planes/{stem.format(kind)}.fits" for kind in "iwd")
    return [image, f"--{role}-weight", weight, f"--{role}-mask", mask]


def format_psf_arguments(role):
    noise, psf = f"jwst/{role}.noise.fits", f"jwst/{role}.psf.fits"
    return [f"jwst/{role}.fits", f"--{role}-sigma", noise, f"--{role}-psf", psf]


def get_decam_path(night):
    return f"decam_transient/DEC-OBS{night}.mini.fits"


# Arguments of dia-subtract, and the 1-based positions of known variable sources.
STATIC_FIELDS = {
    "toros": ([f"toros/aligned_eso085-030-00{n}.fit" for n in (4, 5)], []),
    "decam_planes": (
        format_mask_arguments("ref", "c4d_170316_062107_oo{}_z_ls9.N2")
        + format_mask_arguments("new", "c4d_150411_035242_oo{}_z_ls9.N3"),
        [(185, 28)],
    ),
    "jwst": (format_psf_arguments("ref") + format_psf_arguments("new"), [(733, 257), (236, 648)]),
    "decam_transient": ([get_decam_path("04a"), get_decam_path("04e")], []),
}
TRANSIENT_FIELDS = {
    "microlens": ([f"microlens/AKB13475I0{n}.fits" for n in ("173", "096")], [(279.8, 223.9)]),
    "decam_transient": ([get_decam_path("18a"), get_decam_path("04e")], [(129.7, 128.6)]),
}


def main(parts=()):
    data = os.environ.get("DIA_TEST_DATA")
    print(f"| Classifier {read_model().id} | Measured |\n|---|---|")
    for name, (evaluate, needs_data) in PARTS.items():
        if parts and name not in parts:
            continue
        if needs_data and not data:
            print(f"| {name} | skipped: needs real frames in DIA_TEST_DATA |")
            continue
        with tempfile.TemporaryDirectory() as temp_directory:
            for row in evaluate(Path(data or ".").resolve(), Path(temp_directory)):
                print(f"| {' | '.join(row)} |", flush=True)


def evaluate_shared_pairs(data, temp_directory):
    return evaluate_pairs("six shared pairs", [data / "pairs" / name for name in PAIR_NAMES])


def evaluate_simulated_pairs(data, temp_directory):
    def simulate_variant(n):
        options = f"--seed {FIRST_SEED + n} --cosmic-rays 60 --transients 100 {VARIANT_OPTIONS[n]}"
        run_pipe(temp_directory, ["simulate", "-o", str(n), *options.split()])
        return temp_directory / str(n)

    return evaluate_pairs(
        "six simulated pairs", parallel_map(simulate_variant, range(len(VARIANT_OPTIONS)))
    )


def evaluate_hotpants_pairs(data, temp_directory):
    if not shutil.which("hotpants"):
        return [("hotpants", "skipped: needs the hotpants program")]
    return evaluate_pairs(
        "HOTPANTS's differences of the six shared pairs",
        [data / "pairs" / name for name in PAIR_NAMES],
        lambda directory: imported.classify_hotpants_difference(directory, temp_directory),
    )


def classify_pair(directory):
    return run_classifier_pipe(directory, ["ref.fits", "new.fits"])


def evaluate_pairs(title, directories, classify=classify_pair):
    def count_outcomes(directory):
        candidates, truth = classify(directory), read_table(directory / "truth.csv")
        accepted = candidates.take(candidates["is_real"] > 0)
        detectable = np.flatnonzero((truth["snr_ideal"] >= 7) & (truth["saturated"] == 0))
        all_matches, accepted_matches = match_truth(candidates, truth), match_truth(accepted, truth)
        recovered = [
            np.isin(detectable, matches).sum() for matches in (all_matches, accepted_matches)
        ]
        return len(detectable), *recovered, np.sum(all_matches < 0), np.sum(accepted_matches < 0)

    detectable, detected, accepted, artifacts, false_positives = np.sum(
        parallel_map(count_outcomes, directories), axis=0
    )
    recall = f"{accepted / detectable:.1%} ({accepted} of {detectable}; {detected} detected)"
    yield f"Unsaturated injections of ideal S/N ≥ 7 accepted, {title}", recall
    yield (
        f"False candidates accepted, {title}",
        f"{false_positives} (of {artifacts} detected)",
    )


def evaluate_real_pairs(data, temp_directory):
    def classify_case(case):
        arguments, positions = case
        candidates = run_classifier_pipe(data, arguments)
        is_near = np.zeros(len(candidates), bool)
        for x, y in positions:
            is_near |= np.hypot(candidates["x"] + 1 - x, candidates["y"] + 1 - y) <= 3
        return candidates, is_near

    for name, (candidates, is_near) in zip(
        STATIC_FIELDS, parallel_map(classify_case, STATIC_FIELDS.values()), strict=True
    ):
        accepted = f"{candidates['is_real'][~is_near].sum():.0f} (of {np.sum(~is_near)} detected)"
        yield f"Candidates accepted on static field `{name}`", accepted
    for name, (candidates, is_near) in zip(
        TRANSIENT_FIELDS, parallel_map(classify_case, TRANSIENT_FIELDS.values()), strict=True
    ):
        outcome = "accepted" if candidates["is_real"][is_near].any() else "REJECTED"
        p_real = candidates["p_real"][is_near].max(initial=0)
        yield f"The known source in `{name}`", f"{outcome} (p_real {p_real:.3f})"


@cache
def collect_test_sets():
    from training.examples import TEST_STREAMS, collect_examples, generate_test_examples

    return [collect_examples(generate_test_examples, n, TEST_FIELD_COUNT) for n in TEST_STREAMS]


def evaluate_held_out_fields(data, temp_directory):
    for number, table in enumerate(collect_test_sets(), 1):
        yield next(report_error_rates(f"held-out set {number}", table))
    yield from report_error_rates("all held-out sets", Table.concatenate(collect_test_sets()))


def evaluate_calibration(data, temp_directory):
    """Yield the calibration error of p_real on three samples, and draw RELIABILITY_FIGURE."""
    from matplotlib.figure import Figure
    from scipy.stats import binomtest

    from benchmarks.network import TEST_FIELD_COUNT as CUTOUT_FIELD_COUNT
    from training.examples import SURVEY_TEST_STREAM, collect_examples, generate_cutout_examples

    model, fields = read_model(), Table.concatenate(collect_test_sets())
    cutouts = collect_examples(generate_cutout_examples, SURVEY_TEST_STREAM, CUTOUT_FIELD_COUNT)
    samples = {
        "Simulated fields": (model.predict(fields), fields["label"]),
        "Simulated cutouts": (model.predict(cutouts), cutouts["label"]),
        "ZTF alerts": (
            imported.predict_ztf_alerts(data, lambda _, table: model.predict(table)),
            imported.read_ztf_alerts(data)["label"],
        ),
    }
    figure = Figure((5, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="Mean p_real", ylabel="Fraction real (68% interval)")
    axes.plot([0, 1], [0, 1], color="0.7")
    for name, (p_real, is_real) in samples.items():
        bins = np.digitize(p_real, RELIABILITY_EDGES[1:-1])
        members = [bins == index for index in np.unique(bins)]
        predicted, observed = (
            np.array([v[rows].mean() for rows in members]) for v in (p_real, is_real)
        )
        tests = [binomtest(is_real[rows].sum(), rows.sum()) for rows in members]
        intervals = np.transpose([test.proportion_ci(0.68, "wilson") for test in tests])
        axes.errorbar(predicted, observed, np.abs(intervals - observed), fmt="o", label=name)
        error = np.average(np.abs(observed - predicted), weights=np.sum(members, axis=1))
        yield f"{name}: expected calibration error", f"{error:.3f} ({len(p_real)} candidates)"
    axes.legend()
    figure.savefig(RELIABILITY_FIGURE, dpi=90)


def evaluate_augmented_fields(data, temp_directory):
    from training.examples import AUGMENTED_STREAM, collect_examples, generate_augmented_examples

    table = collect_examples(generate_augmented_examples, AUGMENTED_STREAM, AUGMENTED_FIELD_COUNT)
    return report_error_rates("held-out fields with added unmasked artifacts", table)


def report_error_rates(title, table):
    table, model = table.take(np.abs(table["snr"]) >= 7), read_model()
    p_real, is_real = model.predict(table), table["label"]
    accepted = p_real > compute_threshold(p_real[~is_real], 0.01)
    missed = f"{np.mean(~accepted[is_real]):.2%} ({is_real.sum()} real, {np.sum(~is_real)} bogus)"
    yield f"Real sources missed at 1% of bogus accepted, S/N ≥ 7, {title}", missed
    fields = np.unique(table["image_id"].astype(str), return_inverse=True)[1]
    low, high = np.percentile(bootstrap_miss_rate(p_real, is_real, fields), [5, 95])
    interval = f"{low:.2%} to {high:.2%} ({fields.max() + 1} fields with candidates)"
    yield "… its 90% interval, by resampling the fields", interval
    for label, verb in ((False, "bogus accepted"), (True, "real missed")):
        counts = [
            f"{kind} {np.sum(accepted[rows] != label)}/{rows.sum()}"
            for kind in sorted(set(table["kind"][is_real == label]))
            for rows in [table["kind"] == kind]
        ]
        yield f"… {verb}, by kind", ", ".join(counts)
    accepted = p_real > model.threshold
    miss_rate, false_positive_rate = np.mean(~accepted[is_real]), np.mean(accepted[~is_real])
    rates = f"{miss_rate:.2%} missed, {false_positive_rate:.2%} of bogus accepted"
    yield "… at the model's own threshold", rates


def bootstrap_miss_rate(p_real, is_real, fields):
    """Return 500 bootstrap miss rates, resampled by field because artifacts are correlated."""
    rng, count = np.random.default_rng(0), fields.max() + 1
    miss_rates = []
    for _ in range(500):
        multiplicity = np.bincount(rng.integers(count, size=count), minlength=count)[fields]
        p, real = np.repeat(p_real, multiplicity), np.repeat(is_real, multiplicity)
        miss_rates.append(np.mean(p[real] <= compute_threshold(p[~real], 0.01)))
    return miss_rates


PARTS = {
    "pairs": (evaluate_shared_pairs, True),
    "simulated": (evaluate_simulated_pairs, False),
    "real": (evaluate_real_pairs, True),
    "hotpants": (evaluate_hotpants_pairs, True),
    "ztf": (imported.evaluate_ztf_alerts, True),
    "rubin": (imported.evaluate_rubin_alerts, True),
    "toros": (evaluate_injection_training, True),
    "held-out": (evaluate_held_out_fields, False),
    "calibration": (evaluate_calibration, True),
    "network": (imported.evaluate_network, True),
    "augmented": (evaluate_augmented_fields, False),
    "realism": (evaluate_injection_realism, False),
}

if __name__ == "__main__":
    main(sys.argv[1:])
