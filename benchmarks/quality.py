"""`make quality`: quality metrics.

`python -m benchmarks.quality [PART...]`, with PART one of subtraction, classifier and lightcurves.
Real frames come from DIA_TEST_DATA, and SEED sets the seed of the simulations.
"""

import os
import sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np  # noqa: E402

from benchmarks import pairs  # noqa: E402
from dia_tools.align import align  # noqa: E402
from dia_tools.simulate import Config, simulate_pair  # noqa: E402
from dia_tools.subtract import DEFAULT_METHOD, METHODS  # noqa: E402

PEER_ARTIFACT_COUNTS = "sfft 34; HOTPANTS 153, or 78 tuned; ois 227; ProperImage 795"


def print_metrics(title, cases, peers=""):
    metrics = {method: [] for method in METHODS}
    for ref, new, truth in cases:
        pair = align(ref, new)
        for method, subtract in METHODS.items():
            metrics[method].append(pairs.evaluate_difference(subtract(pair), truth))

    def print_row(label, format_cell, peer_results=""):
        cells = [format_cell(values) for values in metrics.values()]
        print("|", " | ".join([label, *cells, peer_results]), "|", flush=True)

    def sum_field(metrics, field):
        return sum(getattr(metric, field) for metric in metrics)

    def format_recall(metrics):
        count, expected = sum_field(metrics, "detected_count"), sum_field(metrics, "expected_count")
        return f"{count / expected:.1%} ({count}/{expected})"

    names = [name + " (default)" * (name == DEFAULT_METHOD) for name in METHODS]
    print(f"\n| {title} | {' | '.join(names)} | Peers |\n{'|---' * (len(names) + 2)}|")
    print_row("Artifacts", lambda v: str(sum_field(v, "artifacts")), peers)
    print_row(
        "Artifacts, including edges and saturation",
        lambda v: str(sum_field(v, "artifacts_anywhere")),
    )
    print_row("Detected, ideal S/N ≥ 7", format_recall)
    print_row("Flux bias, worst pair", lambda v: f"{max((e.bias for e in v), key=abs):+.1%}")
    print_row(
        "Width of flux errors",
        lambda v: f"{np.std(np.hstack([e.pulls for e in v])):.2f}",
    )
    fractions = ", ".join(f"{metric.unmasked_fraction:.2%}" for metric in metrics[DEFAULT_METHOD])
    print(f"\nUnmasked fraction of each overlap: {fractions}")


def report_subtraction():
    seed = int(os.environ.get("SEED", 31000))
    if data := os.environ.get("DIA_TEST_DATA"):
        print_metrics(
            "Six shared pairs",
            (pairs.read_test_pair(Path(data), n) for n in pairs.PAIR_NAMES),
            PEER_ARTIFACT_COUNTS,
        )
    else:
        print("The shared pairs are skipped: DIA_TEST_DATA is not set.")
    simulations = map(simulate_pair, pairs.make_test_configs(seed))
    print_metrics("Six simulated pairs", ((s.ref, s.new, s.truth) for s in simulations))
    errors = []
    for n in range(10):
        geometry = {"rotation": 37 * n, "distortion": n % 2 * 3, "wcs": "absent", "cosmic_rays": 60}
        simulation = simulate_pair(
            Config(
                seed=seed + n, stars=100, faintest_star=18.5, galaxies=0, transients=0, **geometry
            )
        )
        errors.append(
            pairs.measure_registration_error(
                simulation, align(simulation.ref, simulation.new).transform
            )
        )
    print(
        f"\nRegistration error, ten pairs of 100 stars: "
        f"median {np.median(errors):.3f}, worst {max(errors):.3f}"
    )


def main(parts):
    if not parts or "subtraction" in parts:
        report_subtraction()
    if not parts or "classifier" in parts:
        from benchmarks import classifier

        classifier.main()
    if not parts or "lightcurves" in parts:
        from benchmarks import lightcurves

        lightcurves.main()


if __name__ == "__main__":
    main(sys.argv[1:])
