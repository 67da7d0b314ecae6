"""Debian's Firefox, driven by its own protocol, Marionette. Debian has no geckodriver for selenium to use."""

import contextlib
import itertools
import json
import shutil
import socket

from harness import wait_until

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_PREFERENCES = {
    "marionette.port": 0,  # any free one
    "network.dns.disabled": True,  # so that it reaches no other machine
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


class Firefox:
    def __init__(self, connection):
        self._stream, self._numbers = connection, itertools.count(1)
        self._read()  # its greeting
        self.send("WebDriver:NewSession")

    def send(self, command, **parameters):
        message = json.dumps([0, next(self._numbers), command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        *_, error, result = self._read()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def find(self, selector):
        (element,) = self.send("WebDriver:FindElement", using="css selector", value=selector).values()
        return element

    def evaluate(self, expression):
        return self.send("WebDriver:ExecuteScript", script=f"return {expression}", args=[])

    def _read(self):
        length = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox has closed the connection"
            length += byte
        return json.loads(self._stream.read(int(length)))


@contextlib.contextmanager
def firefox(project):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    profile = project.write("profile/user.js", "".join(lines)).parent
    flags = ("--headless", "--marionette", "--no-remote", "--profile", profile)
    process = project.start(FIREFOX, *flags, "about:blank", env=project.env | {"HOME": str(project.root)})
    file = profile / "MarionetteActivePort"
    port = int(wait_until(lambda: file.exists() and file.read_text()))
    with socket.create_connection(("127.0.0.1", port), timeout=90) as link, link.makefile("rwb") as stream:
        browser = Firefox(stream)
        yield browser
        browser.send("Marionette:Quit", flags=["eForceQuit"])
    project.finish(process)
    wait_until(lambda: not project.leftovers())
