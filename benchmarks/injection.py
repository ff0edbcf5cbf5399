"""Accuracy of a classifier trained on injections, and detectability of the injections."""

from dataclasses import replace

import numpy as np

from benchmarks.pipe import read_pipe_table, run_classifier_pipe, run_pipe
from dia_tools.core.columns.features import SETS
from dia_tools.core.table import Table
from dia_tools.core.threads import parallel_map
from dia_tools.io.frames import read_frame, write_frame
from dia_tools.io.tables import read_table
from dia_tools.learn.files import read_model
from dia_tools.learn.model import classify
from dia_tools.learn.training import Settings, train
from dia_tools.score.matching import match_truth

TRAINING_RUNS, TEST_RUNS, REALISM_FIELDS = 8, 20, 6


def evaluate_injection_training(data, directory):
    """Train on the left half of toros and test on the right. As in the paper, each frame serves
    in turn as the reference, and a test realization has 15 copied stars."""
    for index, path in enumerate(sorted((data / "toros").glob("*.fit"))):
        frame = read_frame(str(path))
        for half, pixels in zip(("left", "right"), np.hsplit(frame.pixels, 2), strict=True):
            meta = replace(frame.meta, image_id=f"{half}-{index}")
            with (directory / f"{half}{index}.fits").open("wb") as stream:
                write_frame(stream, replace(frame, pixels=pixels, meta=meta), "")

    def inject_sources(half, index, *options):
        injected, truth = f"{half}-{index}.fits", f"{half}-{index}.truth.csv"
        outputs = "--write-truth", truth, "-o", injected
        command = "inject", f"{half}{index % 2}.fits", "--seed", index, *outputs, *options
        run_pipe(directory, command)
        return [f"{half}{1 - index % 2}.fits", injected], truth

    def build_training_set(index):
        frames, truth = inject_sources("left", index, "--count", 50)
        detect = ["detect", "--threshold", 4]
        run_pipe(directory, ["subtract", *frames], detect, ["features", "-o", f"{index}.csv"])
        return [f"{index}.csv", "--truth", truth]

    def evaluate_models(index):
        frames, truth = inject_sources("right", index)
        candidates = run_classifier_pipe(directory, frames, "--model", "m.npz")
        truth = read_table(directory / truth)
        predictions = [candidates, *(classify(candidates, model) for model in other_models)]
        accepted = [candidates.take(prediction["is_real"] > 0) for prediction in predictions]
        return [count_outcomes(rows, truth) for rows in (*accepted, candidates)]

    tables = parallel_map(build_training_set, range(TRAINING_RUNS))
    command = ["train", *(argument for arguments in tables for argument in arguments), "-o"]
    run_pipe(directory, [*command, "m.npz"])
    run_pipe(directory, [*command, "from_scratch.npz", "--from-scratch"])
    other_models = read_model(directory / "from_scratch.npz"), read_model()
    default, from_scratch, bundled, unclassified = (
        f"{2 * tp / (2 * tp + fp + fn):.3f} (tp {tp}, fp {fp}, fn {fn})"
        for tp, fp, fn in np.sum(parallel_map(evaluate_models, range(TEST_RUNS)), axis=0)
    )
    title = "F1 at S/N ≥ 7, trained by injection on one half of `toros`, tested on the other"
    yield title, default
    yield "… with `--from-scratch`", from_scratch
    yield "… with the bundled model", bundled
    yield "… with no classifier", unclassified


def count_outcomes(candidates, truth):
    matches, expected = match_truth(candidates, truth), np.flatnonzero(truth["snr_ideal"] >= 7)
    tp = np.isin(expected, matches).sum()
    return tp, np.sum(matches < 0), len(expected) - tp


def evaluate_injection_realism(data, directory):
    """Train a classifier to separate injections from simulated sources of the same S/N in the same
    frames. The area under the ROC curve is 0.5 if they are indistinguishable."""
    from sklearn.metrics import roc_auc_score

    def simulate_field(index):
        options = (
            f"--transients 0 --hostless 100 --min-snr 8 --ref-sky 19 --new-seeing {1.8 + index / 5}"
        )
        run_pipe(directory, ["simulate", "-o", index, "--seed", 7200 + index, *options.split()])

    def measure_sources(index, source):
        field_directory = directory / str(index)
        inject = ["inject", "new.fits", "--source", source, "--count", 100, "--min-snr", 8]
        run_pipe(
            field_directory, [*inject, "--write-truth", "injections.csv", "-o", "injected.fits"]
        )
        candidates = read_pipe_table(
            field_directory, ["subtract", "ref.fits", "injected.fits"], ["detect"], ["features"]
        )
        is_true, is_injected = (
            match_truth(candidates, read_table(field_directory / name).select(["x", "y"])) >= 0
            for name in ("truth.csv", "injections.csv")
        )
        candidates = candidates.select(["image_id", *SETS["portable"]]).with_columns(
            {"is_injected": is_injected}
        )
        return candidates.take(is_true != is_injected)

    parallel_map(simulate_field, range(REALISM_FIELDS))
    for source in ("stars", "psf"):
        rows = Table.concatenate(
            parallel_map(lambda index, s=source: measure_sources(index, s), range(REALISM_FIELDS))
        )
        is_injected = rows["is_injected"]
        result = train(rows, is_injected, Settings(folds=3, trees=100))
        area = roc_auc_score(is_injected, result.held_out)
        error = np.sqrt((len(rows) + 1) / (12 * is_injected.sum() * np.sum(~is_injected)))
        title = f"`--source {source}` injections against true sources: area under the ROC curve"
        yield (
            title,
            f"{area:.3f} ± {error:.3f} (top feature {result.importances['feature'][0]})",
        )
