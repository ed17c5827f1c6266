"""A real Chromium that reaches nothing but loopback, where a stand-in answers for Perfetto."""

import http.server
import shutil
import ssl
import subprocess
import threading

import pytest
from selenium import webdriver
from support.browser import Browser

PERFETTO_PAGE = b"""<!doctype html><script>
addEventListener("message", ({ data, source }) => {
  if (data === "PING") source.postMessage("PONG", "*");
  else window.received = { ...data.perfetto, buffer: [...new Uint8Array(data.perfetto.buffer)] };
});
</script>"""


class Perfetto(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits += 1
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(PERFETTO_PAGE)


@pytest.fixture(scope="session")
def perfetto(tmp_path_factory):
    pem = tmp_path_factory.mktemp("perfetto") / "self-signed.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*command, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Perfetto) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.visits = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def browser(perfetto, tmp_path):
    """Fails the test on a script's error, or on anything that the page's policy had to block."""
    hosts = f"MAP ui.perfetto.dev 127.0.0.1:{perfetto.server_port}, MAP * ~NOTFOUND"
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.accept_insecure_certs = True
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    for flag in ["--headless", "--no-sandbox", "--no-proxy-server", "--window-size=1400,1000"]:
        options.add_argument(flag)
    options.add_argument(f"--host-resolver-rules={hosts}, EXCLUDE 127.0.0.1")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield Browser(driver)
        assert [line for line in driver.get_log("browser") if line["source"] != "network"] == []
