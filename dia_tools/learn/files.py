"""Model files: a NumPy .npz archive of arrays with a JSON description, without pickles.

Array members are named after the dataclass fields of `Scaling` and of the predictors, so those
field names are part of the file format.
"""

import io
import json
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dia_tools.core.arrays import Array
from dia_tools.core.errors import DataError, InputError
from dia_tools.io.streams import describe_path, open_input, spool_stream
from dia_tools.learn.model import Model, Scaling
from dia_tools.learn.predictors import PREDICTOR_TYPES

FORMAT_VERSION = 1
MAX_BYTES = 1 << 29  # compressed or not; about five times 800 trees trained on 100,000 rows
BUNDLED = Path(__file__).parent.parent / "learn" / "bundled.npz"
_DESCRIPTION = "description.json"


def write_model(output_stream: BinaryIO, model: Model) -> None:
    description = {
        "format": FORMAT_VERSION,
        "id": model.id,
        "algorithm": model.algorithm,
        "predictor": model.predictor.kind,
        "features": model.features,
        "calibration": model.calibration,
        "threshold": model.threshold,
        "summary": model.summary,
    }
    members = {_DESCRIPTION: json.dumps(description, indent=1).encode()}
    for name, values in model.get_arrays().items():
        np.save(buffer := io.BytesIO(), values, allow_pickle=False)
        members[f"{name}.npy"] = buffer.getvalue()
    if sum(map(len, members.values())) > MAX_BYTES:
        raise DataError(f"the model exceeds {MAX_BYTES >> 20} MiB; train on fewer rows or trees")
    with zipfile.ZipFile(output_stream, "w") as archive:
        for name, data in members.items():
            # The default ZipInfo timestamp is constant, which keeps the output reproducible.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def read_model(path: str | Path | None = None) -> Model:
    """Return the model stored at `path`, or the bundled model if `path` is None."""
    name = describe_path(path := str(path or BUNDLED))
    with open_input(path) as input_stream, spool_stream(input_stream, MAX_BYTES, name) as spooled:
        try:
            with zipfile.ZipFile(spooled) as archive:
                return _read_archive(archive, name)
        except InputError:
            raise
        except Exception as error:  # zipfile, zlib, json and numpy raise different types
            raise InputError(f"{name}: damaged, or not a model file from dia-train") from error


def _read_archive(archive: zipfile.ZipFile, name: str) -> Model:
    members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_BYTES:
        raise InputError(f"{name}: uncompressed size exceeds the limit of {MAX_BYTES >> 20} MiB")
    # zipfile limits the size of a decompressed chunk only for deflate.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("unknown compression")

    def read_member(member: str) -> bytes:
        with archive.open(member) as input_stream:
            return input_stream.read(archive.getinfo(member).file_size + 1)

    def read_arrays(dataclass_type: Any) -> list[Array]:
        contents = (read_member(f"{field.name}.npy") for field in fields(dataclass_type))
        return [np.load(io.BytesIO(content), allow_pickle=False) for content in contents]

    description = json.loads(read_member(_DESCRIPTION))
    if description["format"] > FORMAT_VERSION:
        raise InputError(
            f"{name}: model format {description['format']} is newer than the supported format "
            f"({FORMAT_VERSION}); upgrade dia-tools"
        )
    predictor_type = PREDICTOR_TYPES[description["predictor"]]
    calibration = description["calibration"]
    scaling = read_arrays(Scaling)
    model = Model(
        str(description["algorithm"]),
        tuple(map(str, description["features"])),
        Scaling(*scaling),
        predictor_type(*read_arrays(predictor_type)),
        None if calibration is None else (float(calibration[0]), float(calibration[1])),
        float(description["threshold"]),
        dict(description["summary"]),
    )
    feature_count = len(model.features)
    if not (
        all(values.shape == (feature_count,) and np.isfinite(values).all() for values in scaling)
        and model.predictor.is_valid(feature_count)
        and model.id == description["id"]
    ):
        raise ValueError("inconsistent contents")
    return model
