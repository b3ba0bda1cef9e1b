"""Headless Chromium, driven over the DevTools protocol on a pipe."""

import base64
import json
import os
import shutil
import time
from pathlib import Path

import pytest

_KEY_CODES = {"ArrowLeft": 37, "ArrowRight": 39, "ArrowDown": 40}
CONTROL = 2  # among a key's modifiers


def chromium_command(profile):
    """The program, and the flags that keep it headless and offline. It skips the test where there is no Chromium."""
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("Chromium is not installed")
    command = [program, "--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={Path(profile).absolute()}"]
    command += ["--disable-background-networking", "--disable-component-update"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    return command


class Browser:
    """One tab. A second browser on the same `folder` finds what the first has stored."""

    def __init__(self, folder, *flags):
        command = chromium_command(Path(folder, "profile"))
        command += [*flags, "--remote-debugging-pipe", "--window-size=1366,860", "about:blank"]
        self._downloads = Path(folder, "downloads").absolute()
        their_input, commands = os.pipe()
        answers, their_output = os.pipe()
        # Chromium reads from descriptor 3 and writes to 4. By way of 200, neither overwrites the other.
        moves = [(their_output, 200), (their_input, 3), (200, 4)]
        actions = [(os.POSIX_SPAWN_DUP2, *move) for move in moves]
        actions.append((os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0))
        self._process = os.posix_spawn(command[0], command, os.environ, file_actions=actions)
        os.close(their_input)
        os.close(their_output)
        self._commands = os.fdopen(commands, "wb", 0)
        self._answers = os.fdopen(answers, "rb", 0)
        self._unread = b""
        self._number = 0
        self._session = None
        self.events = []
        self.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(self._downloads))
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self._session = self.call("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._session = None
        self.send("Browser.close")
        self._answers.read()
        os.waitpid(self._process, 0)
        self._commands.close()
        self._answers.close()

    def send(self, method, **parameters):
        self._number += 1
        message = {"id": self._number, "method": method, "params": parameters}
        if self._session:
            message["sessionId"] = self._session
        self._commands.write(json.dumps(message).encode() + b"\0")

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._answers.read(2**20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **parameters):
        self.send(method, **parameters)
        while (message := self._receive()).get("id") != self._number:
            pass
        assert "error" not in message, message
        return message["result"]

    def wait_for(self, *events):
        while (message := self._receive()).get("method") not in events:
            pass
        return message

    def open(self, page):
        self.send("Page.navigate", url=Path(page).absolute().as_uri())
        self.wait_for("Page.loadEventFired")

    def reload(self):
        """Returns whether the page has asked to stay, and then lets it."""
        self.send("Page.reload")
        has_asked = "Dialog" in self.wait_for("Page.loadEventFired", "Page.javascriptDialogOpening")["method"]
        if has_asked:
            self.call("Page.handleJavaScriptDialog", accept=False)
        return has_asked

    def press(self, *keys, **more):
        for left, key in zip(reversed(range(len(keys))), keys, strict=True):
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key) or ord(key.upper()), **more}
            self.send("Input.dispatchKeyEvent", type="keyDown", **event)
            # Waiting for every key would have each one drawn, which takes most of the time.
            (self.send if left % 20 else self.call)("Input.dispatchKeyEvent", type="keyUp", **event)

    def click(self, selector):
        element = f"document.querySelector({json.dumps(selector)})"
        place = self.evaluate(f"{element}.scrollIntoView(); {element}.getBoundingClientRect().toJSON()")
        for kind in ("mousePressed", "mouseReleased"):
            at = {"x": place["x"] + place["width"] / 2, "y": place["y"] + place["height"] / 2}
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).textContent")

    def choose_file(self, key, file):
        """Presses the key that opens the dialog for a file."""
        self.call("Page.setInterceptFileChooserDialog", enabled=True)
        self.events.clear()
        self.press(key)
        opened = [event for event in self.events if event["method"] == "Page.fileChooserOpened"]
        node = (opened[0] if opened else self.wait_for("Page.fileChooserOpened"))["params"]["backendNodeId"]
        self.call("DOM.setFileInputFiles", files=[str(Path(file).absolute())], backendNodeId=node)

    def take_download(self, name, to):
        until((self._downloads / name).exists)
        return Path(shutil.move(self._downloads / name, to))

    def screenshot(self, file):
        Path(file).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


def until(is_so, seconds=30):
    end = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < end
        time.sleep(0.05)
