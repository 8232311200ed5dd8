"""The page in Firefox, which Playwright cannot drive as distributions build it. It speaks WebDriver BiDi."""

import base64
import json
import os
import subprocess
import time

import pytest

from tests.review import archives
from tests.review.browsers import GLANCE_MS, IS_SHOWN, installed, overlays_in, serving

ENTER = "\ue007"
QUIET = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.enabled": False,
}


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **parameters):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": parameters}))
        answer = json.loads(self._socket.recv(timeout=60))
        assert answer["type"] == "success", answer
        return answer["result"]

    def evaluate(self, expression):
        target = {"context": self._context}
        answer = self._send("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not self.evaluate(f"Boolean({condition})"):
            assert time.monotonic() < deadline, condition
            time.sleep(0.05)

    def open(self, address):
        self._send("browsingContext.navigate", context=self._context, url=address, wait="complete")
        self.wait_for("list.card")
        self.evaluate("window.onbeforeunload = null")

    def look(self):
        self.wait_for(IS_SHOWN)
        time.sleep(GLANCE_MS / 1000)

    def perform(self, kind, *actions):
        self.look()
        source = {"type": kind, "id": kind, "actions": actions}
        self._send("input.performActions", context=self._context, actions=[source])

    def press(self, keys):
        for key in keys:
            self.perform("key", {"type": "keyDown", "value": key}, {"type": "keyUp", "value": key})

    def overlays(self):
        self.look()
        box = {
            "type": "box",
            **json.loads(self.evaluate("JSON.stringify($('stage').getBoundingClientRect())")),
        }
        shot = self._send("browsingContext.captureScreenshot", context=self._context, clip=box)
        return overlays_in(base64.b64decode(shot["data"]))[0]


@pytest.fixture
def firefox(tmp_path):
    client = pytest.importorskip("websockets.sync.client")
    profile = tmp_path / "profile"
    profile.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in QUIET.items())
    (profile / "user.js").write_text("".join(lines))
    command = [
        installed("firefox-esr", "firefox"),
        "--headless",
        "--profile",
        profile,
        "--remote-debugging-port=0",
    ]
    environment = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1", "HOME": str(profile)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = next(line for line in process.stderr if "WebDriver BiDi listening" in line).split()[-1]
            with client.connect(f"{address}/session", proxy=None, max_size=None) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


def test_overlays_and_saved_decisions(firefox, tmp_path):
    archives.add_ranked(tmp_path, 6)
    out = archives.score(tmp_path)
    with serving(out) as (_, served):
        for address in ((out / "report.html").as_uri(), served):
            firefox.open(address)
            firefox.press(ENTER)
            assert firefox.overlays() == {"outline", "doubt"}
            firefox.press("ear")
            assert firefox.overlays() == {"outline"}
            firefox.open(address)
            shown = firefox.evaluate(
                "[...document.querySelectorAll('main .decision')].map(n => n.textContent).join()"
            )
            assert shown == "✓ Accepted,✗ Rejected,,,,"
        firefox.press(ENTER + "d")
        firefox.wait_for("editor.isOpen")
        click = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        firefox.perform("pointer", {"type": "pointerMove", "x": 200, "y": 120}, *click)
        assert "outline" in firefox.overlays()
        firefox.press(ENTER)
        firefox.wait_for("!editor.isOpen")
    assert archives.stored(out) == {"m005.png": "accept", "m004.png": "reject", "m003.png": "corrected"}
