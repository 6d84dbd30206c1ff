"""Media on the web, from a server of the test's own."""

import base64
import io
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import PIL.Image
import pytest

import motley
from motley import MotleyError
from motley.data.media import downloads
from motley.engine.logging.reporter import Reporter
from motley.errors import excerpt, redacted
from tests import tiny


@pytest.fixture
def server(monkeypatch):
    """It gives the answers in `script` in turn, and then an image."""
    PIL.Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            own.asked.append((time.monotonic(), self.headers["Authorization"]))
            answer = own.script.pop(0) if own.script else 200
            self.send_response(200 if answer == "half" else answer)
            if answer == 429:
                self.send_header("Retry-After", "1")
            self.send_header("Content-Length", str(image.tell()))
            self.end_headers()
            self.wfile.write(image.getvalue()[: 10 if answer == "half" else None])

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "RETRIES", downloads.RETRIES.new(backoff_factor=0))
    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.script, own.asked = [], []
        own.url = f"http://me:SECRET@127.0.0.1:{own.server_port}/a.png?signature=SECRET"
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield own
        own.shutdown()


def settings(tmp_path, *references):
    rows = [tiny.chat("a", "b"), *(tiny.chat("a", "b", images=[reference]) for reference in references)]
    return [f"data.train={tiny.write_rows(tmp_path / 'data.jsonl', rows)}", f"data.cache={tmp_path / 'cache'}"]


def test_a_download_is_tried_again_and_waits_as_long_as_it_is_asked_to(server, recipe, tmp_path):
    server.script += [503, "half", 429]
    views = list(motley.inspect(recipe, [*settings(tmp_path, server.url), "data.allow_downloads=true"]))
    assert len(views[1].media) == 1 and len(server.asked) == 4
    assert server.asked[3][0] - server.asked[2][0] >= 1
    assert server.asked[3][1] == f"Basic {base64.b64encode(b'me:SECRET').decode()}"


def test_a_missing_file_is_asked_for_once(server, recipe, tmp_path):
    server.script += [404]
    with pytest.raises(MotleyError, match=r"failed download: http://127.0.0.1:\d+/a.png: HTTP 404 Not Found"):
        motley.index(recipe, [*settings(tmp_path, server.url), "data.allow_downloads=true"])
    assert len(server.asked) == 1


@pytest.mark.parametrize("allowed", [True, False])
def test_no_secret_of_an_address_is_stored_or_printed(allowed, server, recipe, tmp_path, capsys):
    server.script += [403]
    references = [server.url, "s3://me:SECRET@bucket/a.png?key=SECRET", [server.url], "http://me:SECRET@[/a.png"]
    skipping = ["data.on_bad_sample=skip", "data.max_bad_share=1", f"data.allow_downloads={allowed}"]
    run = motley.train(recipe, [*settings(tmp_path, *references), *skipping], reporter=Reporter())
    assert len((run.output / "skipped.jsonl").read_text().splitlines()) == len(references)
    stored = [file for file in tmp_path.glob("*/**/*") if file.is_file()]
    assert not [file for file in stored if b"SECRET" in file.read_bytes()]
    assert "SECRET" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SECRET@host/a.png",
        "https://me:SE/C?RET@host/a.png",
        "https://SECRET@host/a.png#SECRET",
        "https://host/a.png?mail=me@home&key=SECRET",
        "https://host/a.png;session=SECRET",
    ],
)
def test_a_url_is_quoted_by_its_host_and_path_alone(url):
    assert redacted(url) == "https://host/a.png"
    assert excerpt({"url": url}) == repr("{'url': 'https://host/a.png'}")


def test_escape_codes_in_data_never_reach_piped_output(recipe, tmp_path, capsys):
    motley.index(recipe, [*settings(tmp_path, "\x1b]0;title\x07\x9b2J.png"), "data.on_bad_sample=skip"])
    printed = capsys.readouterr().err
    assert r"\x1b]0;title\x07\x9b2J.png" in printed and not {"\x1b", "\x07", "\x9b"} & set(printed)
