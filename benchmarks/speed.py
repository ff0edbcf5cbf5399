"""`make bench`: process timings, file to file, interleaved with the peer programs on PATH.

`python -m benchmarks.speed [PART...]` runs the given keys of PARTS. Frames are simulated
into build/bench, or BENCH_DIR if set, and reused by later runs.
"""

import os
import shutil
import sys
from pathlib import Path

from benchmarks import series, workloads
from benchmarks.timing import time_interleaved
from dia_tools.subtract import METHODS

DIRECTORY = Path(os.environ.get("BENCH_DIR", "build/bench")).resolve()
REPEATS = int(os.environ.get("REPEATS", 3))
HOTPANTS_OPTIONS = "-outim out.fits -tu 55000 -iu 55000 -tg 1 -ig 1 -tr 5 -ir 5 -n i -v 0"
SWARP = shutil.which("swarp") or shutil.which("SWarp")
PEERS = {
    "hotpants": shutil.which("hotpants"),
    "swarp": SWARP,
    "source-extractor": shutil.which("source-extractor"),
}


def format_hotpants(field, program="hotpants", ref=None):
    ref = ref or f"{field}/ref.fits"
    return f"{program} -inim {field}/new.fits -tmplim {ref} {HOTPANTS_OPTIONS}"


def format_subtract(field, options=""):
    return f"dia-subtract {field}/ref.fits {field}/new.fits -o out.fits {options}"


def format_pipeline(field):
    stages = "dia-subtract | dia-detect | dia-features | dia-classify"
    return f"dia-align {field}/ref.fits {field}/new.fits | {stages} > out.csv"


def format_peer_pipeline(field):
    """Return a command that runs SWarp, HOTPANTS and SExtractor on `field`."""
    return (
        f"cp {field}/new.head out-ref.head && {SWARP} {field}/ref.fits -IMAGEOUT_NAME out-ref.fits"
        " -WEIGHTOUT_NAME out-weight.fits -SUBTRACT_BACK N -VERBOSE_TYPE QUIET -WRITE_XML N"
        f" && {format_hotpants(field, ref='out-ref.fits')}"
        " && printf 'X_IMAGE\\nY_IMAGE\\nFLUX_AUTO\\nFWHM_IMAGE\\n' > out.param"
        " && source-extractor out.fits -PARAMETERS_NAME out.param -FILTER N -DETECT_THRESH 3"
        " -CATALOG_NAME out.cat -VERBOSE_TYPE QUIET"
    )


def print_timings(title, lines, baseline=None, required_peers=(), repeats=REPEATS):
    """Time the commands in `lines`, and print the speed-up of each relative to `baseline`."""
    if not all(PEERS[peer] for peer in required_peers):
        lines = {name: line for name, line in lines.items() if name != baseline}
    timings = time_interleaved(lines, DIRECTORY, repeats)
    print(f"\n| {title} | Seconds | Peak MB | Speed-up |\n|---|---|---|---|")
    for name, timing in timings.items():
        ratio = f"{timings[baseline].seconds / timing.seconds:.2f}×" if baseline in timings else ""
        print(
            f"| {name} | {timing.seconds:.2f} | {timing.megabytes:.0f} | {ratio} |",
            flush=True,
        )
    return timings


def benchmark_methods(size, kind="sparse", repeats=REPEATS):
    field = workloads.make_pair(DIRECTORY, size, kind)
    lines = {
        "HOTPANTS": format_hotpants(field),
        **{m: format_subtract(field, f"--method {m}") for m in METHODS},
    }
    lines["dia-hotpants"] = format_hotpants(field, "dia-hotpants")
    return print_timings(f"{size}², {kind}", lines, "HOTPANTS", ["hotpants"], repeats)


def benchmark_pipelines(size, kind="sparse"):
    field = workloads.make_pair(DIRECTORY, size, kind, aligned=False)
    lines = {"peers": format_peer_pipeline(field), "pipe": format_pipeline(field)}
    print_timings(f"{size}², {kind}, unaligned", lines, "peers", PEERS)


def benchmark_headline():
    benchmark_methods(4096)
    benchmark_methods(1024, repeats=3 * REPEATS)
    benchmark_pipelines(4096)


def benchmark_scaling():
    small, large = (workloads.make_pair(DIRECTORY, size) for size in (4096, 8192))
    lines = {"8192²": format_subtract(large), "4096²": format_subtract(small)}
    print_timings("Size", lines, "8192²")
    lines = {f"{n} threads": format_subtract(small, f"--threads {n}") for n in (1, 2)}
    print_timings("Threads, 4096²", lines, "1 threads")
    lines = {"--help": "dia-subtract --help", "import click": "python -c 'import click'"}
    print_timings("Start-up", lines, "--help", repeats=7 * REPEATS)


def benchmark_sizes():
    for size, kind in ((512, "sparse"), (2048, "sparse"), (2048, "crowded"), (4096, "crowded")):
        benchmark_methods(size, kind, repeats=1)
    benchmark_methods(8192, repeats=1)
    benchmark_pipelines(512)
    benchmark_pipelines(2048, "crowded")


def benchmark_atypical_inputs():
    """Time inputs that were not used for optimization."""
    for kind, (ref, new) in workloads.make_atypical_pairs(DIRECTORY).items():
        lines = {
            "HOTPANTS": f"hotpants -inim '{new}' -tmplim '{ref}' {HOTPANTS_OPTIONS}",
            **{m: f"dia-subtract '{ref}' '{new}' -o out.fits --method {m}" for m in METHODS},
        }
        print_timings(kind, lines, "HOTPANTS", ["hotpants"], repeats=1)


def benchmark_commands():
    field = workloads.make_products(DIRECTORY, 4096)
    print_timings("Each command on files, 4096²", workloads.format_commands(field), repeats=1)
    frames = workloads.make_references(DIRECTORY)
    lines = {
        "SWarp": f"{SWARP} {frames}/ref-*.fits -COMBINE_TYPE CLIPPED -WEIGHT_TYPE BACKGROUND"
        " -IMAGEOUT_NAME out.fits -WEIGHTOUT_NAME out-weight.fits -VERBOSE_TYPE QUIET -WRITE_XML N",
        "dia-stack": f"dia-stack {frames}/ref-*.fits -o out.fits",
    }
    print_timings("Ten 2048² frames", lines, "SWarp", ["swarp"])
    batch = (
        "mkdir batch && cd batch && dia-batch makefile -o Makefile"
        f" && make -j NIGHTS=../{frames} REFERENCES=../{frames}/new.fits && rm -r ../batch"
    )
    print_timings("Ten 2048² frames to candidates", {"dia-batch": batch}, repeats=1)


def benchmark_rows():
    field = workloads.make_products(DIRECTORY, 4096)
    lines = {}
    for count in (100_000, 1_000_000):
        detected, featured, classified = workloads.make_long_tables(DIRECTORY, field, count)
        lines[f"dia-features, {count:,}"] = f"dia-features {detected} -o out.csv"
        lines[f"dia-classify, {count:,}"] = f"dia-classify {featured} -o out.csv"
        lines[f"dia-score, {count:,}"] = (
            f"dia-score {classified} --truth {field}/truth.csv -o out.csv"
        )
    print_timings("Rows", dict(sorted(lines.items())), repeats=1)


def benchmark_series():
    print()
    series.main(["speed", "memory"])


PARTS = {
    "headline": benchmark_headline,
    "scaling": benchmark_scaling,
    "sizes": benchmark_sizes,
    "atypical": benchmark_atypical_inputs,
    "commands": benchmark_commands,
    "rows": benchmark_rows,
    "series": benchmark_series,
}

if __name__ == "__main__":
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    for peer, path in PEERS.items():
        if not path:
            print(f"{peer} is not on PATH; comparisons with it are skipped.")
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
