"""dia-hotpants"""

import shlex
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from dia_tools.cli.command import command
from dia_tools.cli.hotpants_flags import MAX_REGIONS, HotpantsCommand, add_hotpants_flags
from dia_tools.core.errors import InputError, UsageError

if TYPE_CHECKING:
    from dia_tools.hotpants import Exposure, Request

_EXPOSURE_FLAGS = {
    "upper": "u",
    "kernel_upper": "uk",
    "lower": "l",
    "gain": "g",
    "read_noise": "r",
    "pedestal": "p",
    "noise": "ni",
    "mask": "mi",
}


@command(
    "dia-hotpants",
    cls=HotpantsCommand,
    examples="""
    # The difference in the image's units, and its noise:
    dia-hotpants -inim new.fits -tmplim ref.fits -outim diff.fits -oni noise.fits -n i
    # Convolve the template by a given basis, with every plane in one file:
    dia-hotpants -inim new.fits -tmplim ref.fits -outim diff.fits -c t -ng 2 4 0.8 2 2.0 -allm
    # Replace HOTPANTS in a pipeline that calls it by name:
    ln -s "$(command -v dia-hotpants)" ~/.local/bin/hotpants
    """,
)
@add_hotpants_flags
def main(**options: Any) -> None:
    """Subtract a template from an aligned image, with the command line and outputs of HOTPANTS.

    The kernel fit is that of dia-subtract --method hotpants, but the difference is not
    decorrelated. The header cards and mask bits are those of HOTPANTS. As in HOTPANTS, the default
    units are the template's, bad pixels and a border of one kernel radius are filled with 1e-30,
    and the frames are not resampled. Input images may be named FILE[EXT] or FILE+N, followed by a
    section [X1:X2,Y1:Y2]. The program may be linked under the name hotpants.

    These defaults are measured from the data; the default of HOTPANTS is in parentheses:

    \b
    -tu -iu (25000)    the saturation level, from the header and the stars' peaks
    -tuk -iuk (25000)  the same
    -tl -il (0)        10 sigma below the sky, so a sky-subtracted frame is valid;
                       flat padding and NaN are bad at any level
    -tg -ig (1)        the header's gain, checked against the pixels
    -tr -ir (0)        the measured noise of the sky; also when a read noise is given
                       but the sky was subtracted and no pedestal restores it
    -tmi -imi -tni -ini (none)  mask and noise extensions of the input files
    -r (10) -rss (15)  the kernel radius of dia-subtract, and that plus 5 pixels
    -ng (3 6 0.7 4 1.5 2 3.0)   four Gaussians scaled to the seeing
    -ko (2)            0 to 3, by cross-validation on the stars
    -bgo (1)           a smooth mesh with a resolution of about 200 pixels
    -nsx -nsy (10) -nss (3)     up to 160 bright stars, spread over the region

    For unaligned or entirely masked frames the exit status is 3 and nothing is written. A region
    with too few stars uses the kernel of the entire frame, and too few stars for -ko lower the
    order; both print a warning. The kernel sum may vary over a region, and KSUM is its mean over
    the stars. The kernel table holds a least-squares fit in the parametrization of HOTPANTS. The
    header statistics use at most 262,144 pixels per region. -ki and -pca are not supported.
    """
    flags = SimpleNamespace(**options)
    products = {"convolved": flags.oci, "scaled": flags.ond, "noise": flags.oni, "mask": flags.omi}
    switches = {"convolved": flags.cim, "scaled": flags.ndm, "noise": flags.nim}
    extensions = tuple(name for name, is_set in switches.items() if is_set or flags.allm)
    files = {"difference": flags.outim, "kernel": flags.oki, **products}
    files = {name: path for name, path in files.items() if path is not None}
    _check_flags(flags, list(files.values()))

    from dia_tools.core.threads import parallel_map
    from dia_tools.hotpants import subtract
    from dia_tools.hotpants.files import outputs
    from dia_tools.hotpants.files.inputs import read_exposure
    from dia_tools.io.streams import open_output

    def read_input(prefix: str) -> Exposure:
        levels = {name: options[prefix + suffix] for name, suffix in _EXPOSURE_FLAGS.items()}
        return read_exposure(flags.inim if prefix == "i" else flags.tmplim, **levels)

    paths = {"TARGET": flags.inim, "TEMPLATE": flags.tmplim, "DIFFIM": flags.outim}
    layout = outputs.OutputLayout(
        shlex.join(["dia-hotpants", *click.get_current_context().meta["arguments"]]),
        paths | ({"KERFILE": flags.oki} if flags.oki else {}),
        extensions,
        flags.hki,
        (flags.obs, flags.obz) if flags.sht else None,
        (flags.nbs, flags.nbz) if flags.nsht else None,
    )
    # Callers test for the difference file, so it is opened first and renamed last.
    with ExitStack() as stack:
        streams = [stack.enter_context(outputs.open_fits_output(path)) for path in files.values()]
        image, template = parallel_map(read_input, "it")
        request = _build_request(flags, frozenset({*files, *extensions}), image, template)
        result = subtract(image, template, request, _print_message)
        for name, stream in zip(files, streams, strict=True):
            outputs.write_output(stream, name, result, image.frame.meta, layout)
            stream.flush()
        for suffix in outputs.STAMP_SUFFIXES if flags.savexy else ():
            if not suffix or not flags.savexy.startswith("/dev/") and flags.savexy != "-":
                stream = stack.enter_context(open_output(flags.savexy + suffix))
                outputs.write_stamps(stream, result, suffix)
    for index, region in enumerate(result.regions if flags.v >= 1 else ()):
        kernel = region.match.kernel
        _print_message(
            f"region {index}: {'template' if kernel.convolved == 'ref' else 'image'} convolved, "
            f"kernel sum {kernel.mean_sum:.5g}, order {kernel.field.order}, "
            f"{len(kernel.stars)} stars"
        )


def _print_message(message: str) -> None:
    click.echo(f"dia-hotpants: {message}", err=True)


def _check_flags(flags: SimpleNamespace, outputs: list[str]) -> None:
    for lower, upper in (("tl", "tu"), ("il", "iu")):
        limits = getattr(flags, lower), getattr(flags, upper)
        if None not in limits and limits[0] >= limits[1]:
            raise UsageError(f"-{lower} must be below -{upper}")
    for first, second in (("rf", "rkw"), ("ssf", "cmp")):
        if getattr(flags, first) and getattr(flags, second):
            raise UsageError(f"give -{first} or -{second}, not both")
    for path in outputs if flags.nc else ():
        if Path(path).is_file():
            raise InputError(f"{path}: exists, and -nc forbids replacing it")


def _build_request(
    flags: SimpleNamespace, products: frozenset[str], image: Exposure, template: Exposure
) -> Request:
    from dia_tools.hotpants import Request
    from dia_tools.hotpants.files.inputs import read_header_regions, read_regions, read_stamp_list
    from dia_tools.hotpants.request import DEFAULT_CELLS

    regions = read_regions(flags.rf) if flags.rf else ()
    if flags.rkw:
        regions = read_header_regions([image.frame, template.frame], *flags.rkw)
    if (len(regions) or flags.nrx * flags.nry) > MAX_REGIONS:
        raise UsageError(f"more than the limit of {MAX_REGIONS} regions; check -nrx, -nry and -rf")
    left, right, bottom, top = flags.gd or (0, 0, 0, 0)
    height, width = image.frame.pixels.shape
    cells = flags.nsx or DEFAULT_CELLS[0], flags.nsy or DEFAULT_CELLS[1]
    listed = flags.ssf or flags.cmp
    return Request(
        convolve={"t": "ref", "i": "new"}.get(flags.c),
        same_direction=flags.sconv,
        normalise=flags.n,
        kernel_radius=flags.r,
        stamp_radius=flags.rss,
        kernel_order=flags.ko,
        background_order=flags.bgo,
        gaussians=flags.ng,
        area=(slice(bottom, top or height), slice(left, right or width)),
        grid=(flags.nrx, flags.nry),
        regions=regions,
        cells=cells if flags.nsx or flags.nsy or flags.nss else None,
        stars_per_cell=flags.nss or 1,
        listed_stars=read_stamp_list(listed, bool(flags.cmp)) if listed else None,
        find_stars=bool(flags.afssc),
        min_good_fraction=flags.kfm,
        fill=flags.fi,
        noise_fill=flags.fin,
        fill_bad=flags.mous >= 0,
        convolve_variance=flags.convvar,
        rescale_ok_noise=flags.okn,
        products=products,
    )
