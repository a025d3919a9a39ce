"""Drives headless Chromium through its DevTools pipe, which needs no driver and opens no port.

It also takes a report's picture:

    python -m tests.runners.reports.browser report.html report.png [WIDTH HEIGHT]
"""

import base64
import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CHROMIUM = next(filter(None, map(shutil.which, ("chromium-headless-shell", "chromium"))), None)
_FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--hide-scrollbars",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
_PATIENCE_SECONDS = 120

_HOLD_CLOCK = """
    window.getTime ??= Date.prototype.getTime;
    window.gestureTime = (window.gestureTime ?? 0) + 1000;
    void (Date.prototype.getTime = () => gestureTime);
"""


class Page:
    def __init__(self, process, downloads):
        self._process, self._downloads = process, downloads
        self._unread, self._calls, self._session, self.events = b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        allowed = {"behavior": "allowAndName", "eventsEnabled": True}
        self.call("Browser.setDownloadBehavior", downloadPath=str(downloads), **allowed)
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        offline = {"offline": True, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.call("Network.emulateNetworkConditions", **offline)

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, file, width=1280, height=1000, scale=1, is_phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": is_phone}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setTouchEmulationEnabled", enabled=is_phone)
        # From the page itself this would be a reload, which keeps the reader's choices.
        self.load("Page.navigate", url="about:blank")
        self.events.clear()
        self.load("Page.navigate", url=Path(file).resolve().as_uri())
        self.evaluate("READY")

    def load(self, method, **params):
        since = len(self.events)
        self.call(method, **params)
        self._wait_for("Page.loadEventFired", since)

    def leave_and_go_back(self):
        self.load("Page.navigate", url="about:blank")
        history = self.call("Page.getNavigationHistory")
        earlier = history["entries"][history["currentIndex"] - 1]
        self.load("Page.navigateToHistoryEntry", entryId=earlier["id"])
        self.evaluate("READY")

    def evaluate(self, script):
        options = {"returnByValue": True, "awaitPromise": True}
        reply = self.call("Runtime.evaluate", expression=script, **options)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    def press(self, key, code):
        text = {"Enter": "\r"}.get(key, "")
        for kind in ("keyDown", "keyUp"):
            self.call(
                "Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, text=text
            )

    def box(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")[0]

    def drag(self, selector, start, end, clicks=1, heights=(0.5, 0.5), block="center"):
        """Drags the mouse between two shares of an element's width, and two of its height."""
        first, last = self._points(selector, (start, end), heights, block)
        moves = [("mousePressed", first), *[("mouseMoved", last)] * (last != first)]
        # Plotly counts clicks by the clock. It stands still during a gesture, however busy the
        # machine is, and each gesture is a second later than the one before.
        self.evaluate(_HOLD_CLOCK)
        for count in range(1, clicks + 1):
            for kind, point in (*moves, ("mouseReleased", last)):
                mouse = {"button": "left", "buttons": 1, "clickCount": count}
                self.call("Input.dispatchMouseEvent", type=kind, **point, **mouse)
        self.evaluate("void (Date.prototype.getTime = getTime)")
        self._settle()

    def mouse_click(self, selector, clicks=1, block="center"):
        self.drag(selector, 0.5, 0.5, clicks, block=block)

    def swipe(self, selector, widths, heights):
        """Moves a finger as `drag` moves the mouse. Returns how far the page has scrolled."""
        first, last = self._points(selector, widths, heights, "center")
        before = self.evaluate("scrollY")
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[first])
        for share in (0.25, 0.5, 0.75, 1, 1, 1):
            point = {axis: first[axis] + share * (last[axis] - first[axis]) for axis in "xy"}
            self.call("Input.dispatchTouchEvent", type="touchMove", touchPoints=[point])
            self._settle()
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self._settle()
        return self.evaluate("scrollY") - before

    def tap(self, selector):
        points = self._points(selector, [0.5], [0.5], "center")
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=points)
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self._settle()

    def _points(self, selector, widths, heights, block):
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: {block!r}}})")
        box = self.box(selector)
        return [
            {"x": box["x"] + across * box["width"], "y": box["y"] + down * box["height"]}
            for across, down in zip(widths, heights, strict=True)
        ]

    def _settle(self):
        self.evaluate("new Promise(done => setTimeout(done, 50))")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).textContent")

    def click(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).click()")

    def choose(self, selector, value):
        menu = f"document.querySelector({selector!r})"
        events = f"for (const name of ['input', 'change']) {menu}.dispatchEvent(new Event(name))"
        self.evaluate(f"{menu}.value = {value!r}; {events}")

    def download(self, selector):
        """Clicks a button, and returns the name and the bytes of the file that it saves."""
        since = len(self.events)
        self.click(selector)
        done = self._wait_for("Browser.downloadProgress", since, state="completed")
        name = self._sent("Browser.downloadWillBegin", since)[0]["suggestedFilename"]
        return name, (self._downloads / done["guid"]).read_bytes()

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def errors(self):
        entries = [event["entry"] for event in self._sent("Log.entryAdded")]
        return [
            *self._sent("Runtime.exceptionThrown"),
            *(call for call in self._sent("Runtime.consoleAPICalled") if call["type"] == "error"),
            *(entry for entry in entries if entry["level"] == "error"),
        ]

    def requests(self):
        urls = (event["request"]["url"] for event in self._sent("Network.requestWillBeSent"))
        return [url for url in urls if not url.startswith(("data:", "blob:"))]

    def _sent(self, method, since=0):
        return [event["params"] for event in self.events[since:] if event.get("method") == method]

    def _wait_for(self, method, since, **wanted):
        while not (found := [p for p in self._sent(method, since) if wanted.items() <= p.items()]):
            self._receive()
        return found[0]

    def _receive(self):
        pipe = self._process.stdout
        while b"\0" not in self._unread:
            assert select.select([pipe], [], [], _PATIENCE_SECONDS)[0], "Chromium is silent."
            chunk = os.read(pipe.fileno(), 1 << 20)
            assert chunk, "Chromium has exited."
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]


@contextlib.contextmanager
def chromium():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        flags = [*_FLAGS, f"--user-data-dir={folder}/profile"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # It refuses to start as root otherwise.
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", CHROMIUM, *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, start_new_session=True) as process:
            try:
                yield Page(process, Path(folder))
            finally:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    report, picture, *size = sys.argv[1:]
    with chromium() as page:
        page.open(report, *map(int, size), scale=1.5)
        Path(picture).write_bytes(page.screenshot())
