"""A real, headless browser that talks to nothing but the page it is sent to."""

import os
import re
import shutil
from contextlib import contextmanager

from selenium import webdriver

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.waiting import wait_until

# conda-forge's Firefox leaves these to the system, and a server seldom has them.
FIREFOX_LIBRARIES = {"gtk3": "3.24.52", "alsa-lib": "1.2.16.1"}
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.enabled": False,
    "app.normandy.enabled": False,
    "browser.region.update.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "services.settings.server": "data:,",
    "toolkit.telemetry.enabled": False,
}
CHROME_ARGUMENTS = (
    "--headless=new",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def browser(size=None):
    """One from PATH if it has a driver there too, or else Firefox from conda-forge."""
    # Both paths are always given, so Selenium Manager has no reason to run. Should it, it is mute.
    os.environ.update(SE_AVOID_STATS="true", SE_OFFLINE="true")
    with _chrome() or _firefox() as driver:
        if size:  # no window can be made as narrow as a phone
            viewport = dict(zip(("width", "height"), size, strict=True))
            driver.browsing_context.set_viewport(driver.current_window_handle, viewport)
        yield driver


def text(page, selector):
    return page.execute_script("return document.querySelector(arguments[0]).innerText", selector)


def shows(page, selector, pattern):
    wait_until(lambda: re.search(pattern, text(page, selector)), f"{pattern} in {selector}")


def _on_path(*names):
    return next(filter(None, map(shutil.which, names)), None)


def _chrome():
    program = _on_path("chromium", "chromium-browser", "google-chrome")
    if not (program and (driver := _on_path("chromedriver"))):
        return None
    options = webdriver.ChromeOptions()
    options.enable_bidi = True
    options.binary_location = program
    for argument in CHROME_ARGUMENTS:
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chrome does not start as root otherwise
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def _firefox():
    program, driver = _on_path("firefox", "firefox-esr"), _on_path("geckodriver")
    environment = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}  # honours the server above
    if not (program and driver):
        program = binaries.find("firefox").parent / "FirefoxApp" / "firefox"
        driver = binaries.find("geckodriver")
        prefixes = [binaries.install(*package) for package in FIREFOX_LIBRARIES.items()]
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(str(p / "lib") for p in prefixes)
        environment["FONTCONFIG_PATH"] = str(prefixes[0] / "etc" / "fonts")
    options = webdriver.FirefoxOptions()
    options.enable_bidi = True
    options.binary_location = str(program)
    options.add_argument("--headless")
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(str(driver), env=environment))
