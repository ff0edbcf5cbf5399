import pytest

from dia_tools.batch.pairs import read_manifest
from dia_tools.core.errors import InputError


def read_options(directory, text):
    (directory / "pairs.csv").write_text(text)
    return [job.options for job in read_manifest(str(directory / "pairs.csv"))]


@pytest.mark.parametrize(
    "header",
    [
        "ref,new,new_mask,ref_gain",
        "Ref,New,New Mask,Ref Gain",
        "REF,NEW,NEW-MASK,REF-GAIN",
        "Ref,New,NewMask,RefGain",
        "ref (path),new (path),new  mask,Ref. gain [e/ADU]",
    ],
)
def test_read_manifest_accepts_header_spellings(tmp_path, header):
    options = read_options(tmp_path, f"{header}\nr.fits,n.fits,m.fits,1.15\n")
    assert options == [(f"--new-mask={tmp_path}/m.fits", "--ref-gain=1.15")]


@pytest.mark.parametrize("row", ["r;n;1,15;6,5E+04", "r\tn\t1,15\t65000,0", 'r,n,"1,15",65000'])
def test_read_manifest_parses_decimal_commas(tmp_path, row):
    header = row[1].join(["ref", "new", "new_gain", "new_saturation"])
    options = read_options(tmp_path, f"{header}\n{row}\n")
    assert options == [("--new-gain=1.15", "--new-saturation=65000")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ref,new,New Mask,new-mask\nr,n,a,b\n", "all name new_mask"),
        ('ref,new,new_saturation\nr,n,"65,000"\n', "line 2.*ambiguous"),
        ("ref,new,new_gain\nr,n,high\n", "line 2.*not a number"),
    ],
)
def test_read_manifest_ambiguous_or_invalid_input_raises_error(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_options(tmp_path, text)
