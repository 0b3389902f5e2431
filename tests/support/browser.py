"""Headless Chromium and Firefox, which are found on PATH, behind one small interface."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from tests.support.processes import wait_until

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")

_QUIET_CHROMIUM = "gpu", "quic", "background-networking", "component-update", "sync"
# Beyond what Firefox itself turns off under remote control. It can look up no name at all.
_QUIET_FIREFOX = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.disabledForTesting": True,
    "app.normandy.enabled": False,
    "app.shield.optoutstudies.enabled": False,
    "nimbus.rollouts.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "toolkit.telemetry.enabled": False,
}
_WEBDRIVER_KEYS = {
    "Tab": "\ue004",
    "Enter": "\ue007",
    "ArrowLeft": "\ue012",
    "ArrowRight": "\ue014",
}


class Page:
    """It keeps the `complaints` of its console, and the `requests` that it made."""

    def __init__(self):
        self.complaints, self.requests = [], []

    def open(self, file, width=1200, **choices):
        self.resize(width)
        self.load(f"{file.as_uri()}#{urlencode(choices)}")

    def load(self, address):
        """Afresh, as one who was sent the link would."""
        self.goto("about:blank")
        self.requests.clear()
        self.goto(address)
        self.settle()

    def settle(self):
        """Until the view is there, and its charts are drawn."""
        frames = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        wait_until(
            lambda: (
                self.complaints
                or self.evaluate(f"{frames}.then(() => document.querySelector('main').ariaBusy)")
                == "false"
            )
        )
        self.evaluate(frames)
        assert not self.complaints

    def each(self, selector, value="one.innerText"):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map((one) => {value})")

    def text(self, selector):
        return "\n".join(self.each(selector))

    def rows(self, selector, value="cell.innerText.trim()"):
        return self.each(f"{selector} tbody tr", f"[...one.cells].map((cell) => {value})")

    def place(self, selector, across=0.5):
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'center'}})")
        box = self.each(selector, "one.getBoundingClientRect().toJSON()")[0]
        return round(box["x"] + across * box["width"]), round(box["y"] + box["height"] / 2)

    def click(self, selector):
        self.drag(at := self.place(selector), at)
        self.settle()

    def tab_to(self, selector):
        for _ in range(200):
            self.press("Tab")
            if self.evaluate(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"the keyboard does not reach {selector}")

    def press(self, *keys):
        for key in keys:
            self.strike(key)
        if keys != ("Tab",):
            self.settle()


class _Chromium(Page):
    def __init__(self, page):
        super().__init__()
        self.page, self.goto, self.evaluate = page, page.goto, page.evaluate
        self.strike = page.keyboard.press
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda what: self.complaints.append(str(what)))
        page.on("request", lambda request: self.requests.append(request.url))

    def resize(self, width):
        self.page.set_viewport_size({"width": width, "height": 900})

    def point(self, at):
        self.page.mouse.move(*at)

    def drag(self, start, end):
        self.point(start)
        self.page.mouse.down()
        self.point(end)
        self.page.mouse.up()

    def touch(self, start, end=None):
        """A tap, or a finger's drag."""
        session = self.page.context.new_cdp_session(self.page)
        steps = [("touchStart", [start]), *[("touchMove", [end])] * bool(end), ("touchEnd", [])]
        for kind, places in steps:
            points = [{"x": x, "y": y} for x, y in places]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            self.settle()
        session.detach()

    def switch_to(self, scheme):
        self.page.emulate_media(color_scheme=scheme)
        self.settle()


class _Firefox(Page):
    """By WebDriver BiDi, since Playwright drives only its own build of Firefox."""

    def __init__(self, socket):
        super().__init__()
        self._socket, self._ids = socket, itertools.count()
        self._call("session.new", capabilities={})
        self._call("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])
        self._tab = self._call("browsingContext.create", type="tab")["context"]

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(60)))["type"] == "event":
            event = message["params"]
            if "request" not in event:
                self.complaints.append(event["text"])
            elif event["context"] and not event["request"]["url"].startswith("data:"):
                self.requests.append(event["request"]["url"])
        assert message["type"] == "success", message
        return message["result"]

    def _act(self, kind, *actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self._call("input.performActions", context=self._tab, actions=[source])

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, expression):
        as_json = f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))"
        target = {"context": self._tab}
        found = self._call("script.evaluate", expression=as_json, target=target, awaitPromise=True)
        assert found["type"] == "success", found
        return json.loads(found["result"]["value"])

    def resize(self, width):
        viewport = {"width": width, "height": 900}
        self._call("browsingContext.setViewport", context=self._tab, viewport=viewport)

    def strike(self, key):
        value = _WEBDRIVER_KEYS.get(key, key)
        self._act("key", *({"type": way, "value": value} for way in ("keyDown", "keyUp")))

    def point(self, at):
        self._act("pointer", {"type": "pointerMove", "x": at[0], "y": at[1]})

    def drag(self, start, end):
        for at, way in (start, "pointerDown"), (end, "pointerUp"):
            self.point(at)
            self._act("pointer", {"type": way, "button": 0})


@contextlib.contextmanager
def chromium(is_dark=False, has_scripts=True, has_touch=False):
    from playwright.sync_api import sync_playwright

    assert CHROMIUM, "Chromium is not installed"
    with sync_playwright() as playwright:
        flags = [f"--disable-{name}" for name in _QUIET_CHROMIUM]
        flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
            scheme = "dark" if is_dark else "light"
            abilities = {"java_script_enabled": has_scripts, "has_touch": has_touch}
            yield _Chromium(browser.new_page(offline=True, color_scheme=scheme, **abilities))


@contextlib.contextmanager
def firefox(is_dark=False):
    from websockets.sync.client import connect

    settings = _QUIET_FIREFOX | {
        "layout.css.prefers-color-scheme.content-override": int(not is_dark)
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        lines = (f"user_pref({json.dumps(n)}, {json.dumps(v)});\n" for n, v in settings.items())
        Path(profile, "user.js").write_text("".join(lines))
        line = [FIREFOX, "--headless", "--profile", profile, "--remote-debugging-port", "0"]
        environment = os.environ | {"HOME": profile, "MOZ_CRASHREPORTER_DISABLE": "1"}
        silent = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        with subprocess.Popen(line, env=environment, **silent) as process:
            try:
                announced = Path(profile, "WebDriverBiDiServer.json")
                wait_until(lambda: announced.exists() and announced.stat().st_size)
                address = f"ws://127.0.0.1:{json.loads(announced.read_text())['ws_port']}/session"
                with connect(address, max_size=None, proxy=None) as socket:
                    yield _Firefox(socket)
            finally:
                process.terminate()
