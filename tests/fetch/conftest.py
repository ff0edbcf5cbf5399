"""A loopback server that stands in for VizieR, hips2fits and SkyBoT."""

import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from fields import render_gaussians
from harness import forked
from harness.client import send_request
from harness.fixtures import CommandRunner

CENTER = 359.995, 20.0  # the field includes right ascension 0
SURVEY_ZERO_POINT, SURVEY_FWHM = 25.0, 2.0  # the latter in arcseconds


def draw_catalog(count=260, half_size=0.045):
    rng = np.random.default_rng(3)
    ra, dec = (CENTER + rng.uniform(-half_size, half_size, (count, 2))).T
    magnitude = 18.5 - 4 * rng.random(count) ** 2
    empty_columns = ["imag", "zmag", "e_gmag", "e_rmag", "e_imag", "e_zmag", "pmRA", "pmDE"]
    return dict.fromkeys(empty_columns, np.full(count, np.nan)) | {
        "RA_ICRS": ra % 360,
        "DE_ICRS": dec,
        "gmag": magnitude + rng.normal(0.6, 0.2, count),
        "rmag": magnitude,
    }


def format_votable(columns, infos=""):
    """Return `columns` in the form of a VizieR reply; NaN is an empty cell."""
    types = {"f": 'datatype="double"', "i": 'datatype="long"', "U": 'datatype="char" arraysize="*"'}
    fields = "".join(
        f'<FIELD name="{name}" {types[np.asarray(values).dtype.kind]}/>'
        for name, values in columns.items()
    )
    rows = "".join(
        "<TR>" + "".join(f"<TD>{'' if cell != cell else cell}</TD>" for cell in row) + "</TR>"
        for row in zip(*columns.values(), strict=True)
    )
    table = f"<TABLE>{fields}<DATA><TABLEDATA>{rows}</TABLEDATA></DATA></TABLE>" if rows else ""
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<VOTABLE version="1.4" '
        f'xmlns="http://www.ivoa.net/xml/VOTable/v1.3"><RESOURCE>{table}{infos}</RESOURCE></VOTABLE>'
    ).encode()


def format_fits(pixels):
    fits.writeto(buffer := io.BytesIO(), np.float32(pixels))
    return buffer.getvalue()


def render_survey_image(parameters):
    """Return the stars on the requested grid, scaled as Pan-STARRS stores its r band."""
    header, stars = fits.Header(json.loads(parameters["wcs"])), draw_catalog()
    wcs, shape = WCS(header), (header["NAXIS2"], header["NAXIS1"])
    x, y = wcs.world_to_pixel_values(stars["RA_ICRS"], stars["DE_ICRS"])
    flux = 10 ** (0.4 * (SURVEY_ZERO_POINT - stars["rmag"]))
    pixels = render_gaussians(shape, x, y, flux, SURVEY_FWHM / 3600 / wcs.pixel_scale_matrix[1, 1])
    pixels += np.random.default_rng(0).normal(0, 1, shape)
    return format_fits(np.arcsinh(pixels / 2) / (0.4 * np.log(10)))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urlsplit(self.path)
        parameters = dict(parse_qsl(url.query) + re.findall(r"^([^=\n]+)=?(.*)$", body, re.M))
        self.server.requests.append((url.path, parameters))
        if self.server.replies:
            reply = self.server.replies.pop(0)
        elif url.path.endswith("hips2fits"):
            reply = render_survey_image(parameters)
        else:
            reply = format_votable(draw_catalog())
        if callable(reply):
            reply(self)
        else:
            self.send_reply(*(reply if isinstance(reply, tuple) else (200, reply)))

    do_POST = do_GET

    def do_CONNECT(self):
        self.server.proxied_hosts.append(self.path)
        self.send_reply(403, b"")

    def send_reply(self, status, content, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(content))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class LoopbackRunner(CommandRunner):
    """Runs every dia-fetch with the local server as its mirror and as the proxy of other hosts."""

    def __init__(self, directory, url, monkeypatch):
        super().__init__(forked.get_shared_launcher(), directory)
        environment = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), url)
        environment |= {"no_proxy": "127.0.0.1", "XDG_CACHE_HOME": str(directory / "cache")}

        def send_local_request(*streams, arguments, **request):
            arguments += ["--server", url] * (arguments[0] == "dia-fetch")
            request["environment"] = environment
            return send_request(*streams, arguments=arguments, **request)

        monkeypatch.setattr(forked, "send_request", send_local_request)


@pytest.fixture
def server():
    """The server: it records `requests`, and sends `replies` before its default ones."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies, server.proxied_hosts = [], [], []
        server.stars, server.center = draw_catalog(), CENTER
        server.format_votable, server.format_fits = format_votable, format_fits
        server.render_survey_image = render_survey_image
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert not server.proxied_hosts and not server.replies


@pytest.fixture
def runner(server, tmp_path, monkeypatch):
    return LoopbackRunner(tmp_path, f"http://127.0.0.1:{server.server_port}", monkeypatch)
