import base64
import re

import cv2
import numpy as np
import pytest
from rank.skymaps import write_flat_map
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import Select, WebDriverWait

CANDIDATES = """\
image_id,id,x,y,mjd,sign,flux,flux_err,snr,ref_id,method,p_real,is_real,object_id,Mine
a,2,5,60,60000.5,-1,-90,3,-30,ref,zackay,0.1,0,2,"one, two"
a,1,41,31,60000.5,1,1000,50,20,ref,zackay,0.99,1,1,007
b,1,41,31,60001.5,1,500,50,10,ref,zackay,0.9,1,1,
"""
PHOTOMETRY = """image_id,id,x,y,mjd,flux,flux_err,mag_limit,zp,flags
z,SN,41,31,59999.5,10,50,,,0
a,SN,41,31,60000.5,1000,50,,,0
b,SN,41,31,60001.5,500,50,,,0
c,SN,,,60002.5,,,,,1
"""


@pytest.fixture
def directory(tmp_path, write_diff):
    (tmp_path / "c.csv").write_text(CANDIDATES)
    (tmp_path / "lc.csv").write_text(PHOTOMETRY)
    for name in "ab":
        write_diff(tmp_path / f"{name}.fits", name)
    return tmp_path


@pytest.fixture
def open_report(browser, shell, directory):
    def open_page(arguments):
        shell(f"dia-report -o page.html {arguments}")
        browser.get((directory / "page.html").as_uri())

    return open_page


def find_elements(browser, selector):
    return browser.find_elements("css selector", selector)


def get_ranks(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('#list tbody tr')].map(r => +r.cells[1].innerText)"
    )


def press_keys(browser, keys):
    ActionChains(browser).send_keys(keys).perform()


def save_labels(browser, directory):
    press_keys(browser, "s")
    WebDriverWait(browser, 30, 0.05).until(lambda _: (directory / "marks.csv").exists())
    return (directory / "marks.csv").read_text()


def test_report_stamps_are_centered_oriented_and_ordered(shell, directory):
    page = shell("dia-report c.csv --image a.fits").stdout.decode()
    encoded_images = re.findall(r"data:image/png;base64,([\w+/=]+)", page)
    assert len(encoded_images) == 8
    new, ref, difference, score = (
        cv2.imdecode(np.frombuffer(base64.b64decode(encoded), np.uint8), 0)
        for encoded in encoded_images[:4]
    )
    for stamp in (new, difference, score):
        assert stamp[15, 15] == stamp.max() > 240
    assert ref[15 - 8, 15] > 150 > ref[15, 15]
    assert abs(int(new[15 - 8, 15]) - int(ref[15 - 8, 15])) <= 12
    assert np.median(difference) == pytest.approx(126, abs=4)
    assert shell("dia-report --image a.fits < c.csv").stdout.decode() == page


def test_report_sorts_filters_and_draws_light_curves(open_report, browser):
    open_report("c.csv --image a.fits b.fits")
    assert len(find_elements(browser, "#frames tbody tr")) == 2
    assert "2.0% 25.00 mag" in find_elements(browser, "#frames tbody tr")[0].text
    widths = [image.get_property("naturalWidth") for image in find_elements(browser, "img")]
    assert widths == [31] * 8  # of each object's best detection
    assert "0.990" in find_elements(browser, "#list tbody tr")[0].text
    assert len(find_elements(browser, "#list tr.current circle")) == 2
    by_snr = next(button for button in find_elements(browser, "th button") if button.text == "S/N")
    by_snr.click()
    assert get_ranks(browser) == [2, 1]
    by_snr.click()
    assert get_ranks(browser) == [1, 2]
    Select(find_elements(browser, "#show")[0]).select_by_value("accepted")
    assert get_ranks(browser) == [1]
    Select(find_elements(browser, "#show")[0]).select_by_value("all")
    find_elements(browser, "#min-snr")[0].send_keys("25")
    assert get_ranks(browser) == [2]
    find_elements(browser, "#search")[0].send_keys("rb")
    assert get_ranks(browser) == []
    assert find_elements(browser, "#label-counts")[0].text == "0 real, 0 bogus"


def test_report_matches_forced_photometry_to_objects(open_report, browser):
    open_report("lc.csv c.csv")
    assert [
        len(find_elements(row, "circle")) for row in find_elements(browser, "#list tbody tr")
    ] == [3, 0]
    assert len(find_elements(browser, '#list circle[fill="none"]')) == 1
    open_report("lc.csv")
    assert find_elements(browser, "figcaption")[0].text == "Target SN"


def test_report_labels_persist_after_reload_and_export_all_columns(open_report, browser, directory):
    open_report("c.csv")
    press_keys(browser, "brkurb")
    browser.refresh()
    header, bogus, first, second = CANDIDATES.splitlines()
    real = f"{first},1\n{second}"  # one key labels both detections of the object
    assert save_labels(browser, directory) == f"{header},label\n{real},1\n{bogus},0\n"
    (directory / "marks.csv").rename(directory / "earlier.csv")
    open_report("earlier.csv")
    press_keys(browser, "jr")
    assert save_labels(browser, directory) == f"{header},label\n{real},1\n{bogus},1\n"


def test_report_labels_persist_after_reload_with_empty_local_storage(open_report, browser):
    open_report("c.csv")
    press_keys(browser, "rb")
    browser.execute_script("localStorage.clear()")
    browser.refresh()
    assert find_elements(browser, "#label-counts")[0].text == "1 real, 1 bogus"


def test_report_exported_labels_train_model(open_report, browser, directory, shell):
    rows = [f"f{n % 5},{9 * n + 1},9,{99 - n},{n % 2 + n / 999}" for n in range(60)]
    (directory / "f.csv").write_text("\n".join(["image_id,x,y,snr,psf_chi2", *rows]))
    open_report("f.csv")
    press_keys(browser, "rb" * 30)
    save_labels(browser, directory)
    shell("dia-train marks.csv --label-column label --features psf_chi2 --algorithm svm -o m.npz")
    classified = shell("dia-classify --model m.npz f.csv").stdout.split()
    assert b"".join(line[-1:] for line in classified[1:]) == b"10" * 30


def test_report_escapes_markup(open_report, browser, directory, write_diff):
    text = "</script><b id=bold>$title &amp;</b><!--"
    write_diff(directory / "odd.fits", text, filter=text)
    (directory / "odd.csv").write_text(f"image_id,id,x,y,match_name\n{text},{text},41,31,{text}\n")
    open_report(f"odd.csv --image odd.fits --title '{text}'")
    assert browser.title == text
    assert find_elements(browser, "#frames tbody tr")[0].text.count(text) == 2
    assert find_elements(browser, "#list tbody tr")[0].text.count(text) == 3
    assert find_elements(browser, "#bold") == []


def test_report_2000_candidates_are_paginated_and_under_12_mb(open_report, browser, directory):
    rows = [f"{n},{n % 96 + 1},{n % 64 + 1},{n + 5}" for n in range(2000)]
    (directory / "many.csv").write_text("\n".join(["id,x,y,snr", *rows]))
    open_report("many.csv --image a.fits")
    assert (directory / "page.html").stat().st_size < 12e6
    assert len(find_elements(browser, "img")) == 200
    find_elements(browser, "#next")[0].click()
    assert get_ranks(browser) == list(range(51, 101))
    press_keys(browser, "kr")
    assert save_labels(browser, directory) == f"id,x,y,snr,label\n{rows[-50]},1\n"


def test_report_ranked_objects_keep_order_and_lie_on_sky_map(open_report, browser, directory):
    write_flat_map(directory / "map.fits", 0.5, -20)
    (directory / "ranked.csv").write_text(
        "object_id,x,y,ra,dec,snr,object_rank,veto_reason,host_name\n"
        "1,5,5,359.5,-21,90,2,asteroid,\n1,9,9,1.5,-19,6,1,,NGC 1\n"
    )
    open_report("ranked.csv --skymap map.fits")
    best, vetoed = find_elements(browser, "#list tbody tr")
    assert "NGC 1" in best.text and "veto: asteroid" in vetoed.text
    southwest, northeast = find_elements(browser, "#sky circle")
    assert southwest.rect["x"] > northeast.rect["x"] and southwest.rect["y"] > northeast.rect["y"]
    southwest.click()
    assert find_elements(browser, "#list tr.current") == [vetoed]


def test_report_unranked_table_ignores_user_host_columns(open_report, browser, directory):
    (directory / "own.csv").write_text("id,x,y,snr,host_name,abs_mag\n1,5,5,90,NGC 1,faint\n")
    open_report("own.csv")
    [row] = find_elements(browser, "#list tbody tr")
    assert "90.0" in row.text and "NGC 1" not in row.text


def test_report_without_candidates_shows_zero_count(open_report, browser):
    open_report("<(head -1 c.csv) --image a.fits")
    assert find_elements(browser, "#summary")[0].text.startswith("0 objects")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("<(grep -v ^b c.csv) --image b.fits", "no row matches any --image difference"),
        ("<(cut -d, -f2-4 c.csv) --image a.fits b.fits", "match multiple differences"),
        ("c.csv <(cut -d, -f1-4 c.csv)", "columns differ"),
        ("a.fits", "is FITS"),
    ],
)
def test_report_invalid_input_prints_cause(shell, directory, arguments, cause):
    assert cause in shell(f"dia-report {arguments} -o page.html", status=1, forked=True).stderr
    assert not (directory / "page.html").exists()


def test_report_writes_ds9_regions(shell, directory):
    shell("dia-report c.csv -o c.reg")
    assert (directory / "c.reg").read_text().splitlines()[1:] == [
        "image",
        "circle(41.000,31.000,9) # color=green text={1}",
        "circle(41.000,31.000,9) # color=green text={1}",
        "circle(5.000,60.000,9) # color=red dash=1 text={2}",
    ]
    process = shell("dia-report --format ds9", stdin=b"id,ra,dec,flux\na};b,10:00:00,-2.5,-1\n")
    assert process.stdout.decode().splitlines()[1:] == [
        "icrs",
        'circle(150.0000000,-2.5000000,6") # color=cyan text={a__b}',
    ]
