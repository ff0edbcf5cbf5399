"""dia-import. The module's name has an underscore because `import` is a keyword."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dia_tools.cli.command import (
    INPUT,
    check_replaceable,
    command,
    format_history_line,
    output_option,
)
from dia_tools.cli.frame_options import add_plane_options
from dia_tools.core.errors import DataError, InputError, UsageError

if TYPE_CHECKING:
    from dia_tools.core.difference import Difference
    from dia_tools.external.alerts import Alert


@command(
    "dia-import",
    examples="""
    # Candidates in a HOTPANTS difference
    dia-import hotpants.fits --new new.fits --ref ref.fits | dia-detect > candidates.csv
    # Three cutouts in one file
    dia-import 'cut.fits[DIFF]' --new 'cut.fits[SCI]' --ref 'cut.fits[REF]' --fwhm 2.2 -o diff.fits
    # One row for each ZTF or Rubin alert
    dia-import alerts/*.avro --candidates | dia-features | dia-classify > alerts.csv
    """,
)
@click.argument("inputs", nargs=-1, type=INPUT, metavar="[DIFF | PACKET...]")
@output_option
@click.option("--new", type=INPUT, metavar="FILE", help="The new frame, on the grid of DIFF.")
@click.option("--ref", type=INPUT, metavar="FILE", help="The reference, on the grid of DIFF.")
@add_plane_options("the difference", without=("gain", "saturation"))
@click.option(
    "--fwhm",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="PX",
    help="Approximate FWHM of a point source in the difference; refined on the stars present.",
)
@click.option("--avro", is_flag=True, help="Read a pipe as alert packets. Files are recognized.")
@click.option("--schema", type=INPUT, metavar="AVSC", help="Avro schema of schemaless packets.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write the difference of each alert to DIR/ID.fits.",
)
@click.option(
    "--candidates", is_flag=True, help="Write dia-detect's CSV row for each alert's source."
)
@click.option("--skip-bad", is_flag=True, help="Warn about an unusable alert instead of failing.")
def main(
    inputs: tuple[str, ...],
    output: str,
    new: str | None,
    ref: str | None,
    fwhm: float | None,
    avro: bool,
    schema: str | None,
    directory: Path | None,
    candidates: bool,
    skip_bad: bool,
    **planes: str | None,
) -> None:
    """Convert another program's difference image, or alert packets, for dia-detect.

    DIFF is new minus reference in the new frame's units, from a whole frame to a cutout of 16
    pixels. Its background, its noise, including the correlation between pixels, and its PSF are
    measured unless given. HOTPANTS's fill value, mask and normalization are recognized. The frames
    are optional, but classification is more accurate with them. A PACKET is an Avro file of ZTF or
    Rubin alerts.
    """
    from dia_tools.external import ExternalDifference, import_difference
    from dia_tools.external.alerts import is_packet_file
    from dia_tools.external.files import read_external_difference, read_external_frame
    from dia_tools.io.frames import FrameOptions

    inputs = inputs or ("-",)
    if avro or schema or any(map(is_packet_file, inputs)):
        if new or ref or fwhm or any(planes.values()):
            raise UsageError("packets contain their frames; omit --new, --ref, --fwhm and planes")
        _write_alerts(_import_alerts(inputs, schema, skip_bad), output, directory, candidates)
        return
    if len(inputs) > 1 or directory or candidates or skip_bad:
        raise UsageError("several inputs, --directory, --candidates and --skip-bad require packets")
    if fwhm and planes["psf"]:
        raise UsageError("give only one of --psf and --fwhm")
    options: dict[str, Any] = planes
    frame = read_external_difference(inputs[0], FrameOptions(**options))
    new_frame, ref_frame = (read_external_frame(path) if path else None for path in (new, ref))
    _write_difference(
        output, import_difference(ExternalDifference(frame, new_frame, ref_frame, fwhm))
    )


def _import_alerts(
    paths: tuple[str, ...], schema_path: str | None, skip_bad: bool
) -> Iterator[tuple[Alert, Difference]]:
    """Yield each alert in `paths` with its difference; raise DataError if there is none."""
    from dia_tools.external import import_difference
    from dia_tools.external.alerts import decode_alert, read_records, read_schema

    schema, is_empty = schema_path and read_schema(schema_path), True
    for path in paths:
        for record in read_records(path, schema):
            try:
                alert = decode_alert(record, path)
                difference = import_difference(alert.external)
            except (InputError, DataError) as error:
                if not skip_bad:
                    raise
                click.echo(f"dia-import: skipped {error}", err=True)
                continue
            is_empty = False
            yield alert, difference
    if is_empty:
        raise DataError("the packets contain no usable alert")


def _write_alerts(
    alerts: Iterator[tuple[Alert, Difference]],
    output: str,
    directory: Path | None,
    candidates: bool,
) -> None:
    """Write the differences to `directory`, and the `candidates` or one difference to `output`."""
    from dia_tools.external.alerts import detect_alert_source
    from dia_tools.io.streams import open_output
    from dia_tools.io.tables import write_chunks

    def store_difference(item: tuple[Alert, Difference]) -> tuple[Alert, Difference]:
        if directory:
            directory.mkdir(parents=True, exist_ok=True)
            check_replaceable(path := directory / f"{item[1].meta.image_id}.fits")
            _write_difference(str(path), item[1])
        return item

    if candidates:
        with open_output(output) as stream:
            items = map(store_difference, alerts)
            write_chunks(stream, (detect_alert_source(*item) for item in items))
    elif directory:
        if output != "-":
            raise UsageError("with --directory, -o names the table of --candidates")
        for item in alerts:
            store_difference(item)
    else:
        _, difference = next(alerts)
        if next(alerts, None):
            raise UsageError("the packets contain several alerts; give --directory or --candidates")
        _write_difference(output, difference)


def _write_difference(path: str, difference: Difference) -> None:
    from dia_tools.io.bundles import write_difference
    from dia_tools.io.streams import open_output

    with open_output(path, binary=True, spooled=False) as stream:
        write_difference(stream, difference, format_history_line())
