"""A small simulated field processed by every stage, and the command lines that read each file."""

SIMULATE = (
    "dia-simulate -o . --size 128 --stars 40 --brightest-star 13 --faintest-star 17.5 --galaxies 2"
    " --transients 0 --hostless 4 --fading 2 --min-snr 15 --shift-x 3.3 --shift-y -2.6"
)
STAGES = (
    "dia-align ref.fits new.fits -o pair.fits",
    "dia-subtract pair.fits -o diff.fits",
    "dia-detect diff.fits -o candidates.csv",
    "dia-features candidates.csv -o features.csv",
    "dia-classify features.csv -o classified.csv",
    "dia-phot diff.fits --catalog truth.csv -o curve.csv",
    "dia-detect diff.fits --threshold 2 -o faint.csv",
    "dia-detect diff.fits --threshold 2.5 -o labels.csv",  # enough rows for training
    "dia-features faint.csv -o training.csv",
)
TRAIN = "dia-train --truth labels.csv --folds 2 --features f_snr,f_ring --trees 3 --algorithm"

# file name: command lines that read it as {}. Each writes to "out.*".
READERS = {
    "new.fits": (
        "dia-align ref.fits {} -o out.fits",
        "dia-subtract ref.fits {} -o out.fits",
        "dia-stack ref.fits {} -o out.fits",
        "dia-calibrate {} --catalog stars.csv -o out.fits",
        "dia-inject {} --count 2 --write-truth out.csv -o out.fits",
        "dia-hotpants -inim {} -tmplim new.fits -outim out.fits -v 0",
        "dia-align {} ref.fits -o out.fits",
    ),
    "pair.fits": ("dia-subtract {} -o out.fits", "dia-subtract {} --method zackay -o out.fits"),
    "diff.fits": (
        "dia-detect {} -o out.csv",
        "dia-phot {} --at 60,60 -o out.csv",
        "dia-report candidates.csv --image {} -o out.html",
    ),
    "candidates.csv": (
        "dia-features {} -o out.csv",
        "dia-score {} --truth truth.csv -o out.csv",
        "dia-group {} -o out.csv",
        "dia-report {} --image diff.fits -o out.html",
    ),
    "features.csv": ("dia-classify {} -o out.csv",),
    "training.csv": (f"{TRAIN} knn {{}} -o out.npz",),
    "truth.csv": (
        "dia-score candidates.csv --truth {} --list -o out.csv",
        "dia-phot diff.fits --catalog {} -o out.csv",
    ),
    "stars.csv": (
        "dia-calibrate new.fits --catalog {} -o out.fits",
        "dia-group candidates.csv --catalog {} -o out.csv",
    ),
    "curve.csv": ("dia-plot lightcurve {} --dpi 30 --where id=1 -o out.png",),
    "model.npz": ("dia-classify features.csv --model {} -o out.csv",),
}
USES = [(name, line) for name, lines in READERS.items() for line in lines]


def build_files(launcher, directory, simulate=SIMULATE):
    for line in (f"{simulate} --write-stars stars.csv", *STAGES):
        result = launcher.run(line, directory)
        assert result.status == 0, result.stderr
