"""One JupyterLab and one browser, which all of these tests share."""

import json
import os
import re
import shutil
import socket
import subprocess
import uuid

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from browser.lab import NOTEBOOK, PATIENCE, Lab
from harness import marked_processes, wait_until

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
    "--window-size=1100,1300",
]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells out of sight are not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    # By default the page drops completions that take over a second, as on a loaded machine.
    "completer-extension/manager": {"providerTimeout": 30_000},
}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """JupyterLab's address, with its token, and its folder. It has settings of its own."""
    root, mark = tmp_path_factory.mktemp("lab"), uuid.uuid4().hex
    folders = {
        name: root / name.lower()
        for name in (
            *("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"),
            *("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "XSPAWN_STATE_DIR"),
        )
    }
    for folder in *folders.values(), root / "notebooks":
        folder.mkdir()
    for plugin, values in SETTINGS.items():
        path = folders["JUPYTERLAB_SETTINGS_DIR"] / f"@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]  # If it is taken meanwhile, Jupyter tries the next.
    configuration = {
        # The two lines that docs/guides/teaching.md advises.
        "KernelManager": {"transport": "ipc"},
        "KernelSpecManager": {"allowed_kernelspecs": ["xspawn"]},
        "ServerApp": {"ip": "127.0.0.1", "port": port, "allow_root": True},
        "LabApp": {
            "open_browser": False,
            "expose_app_in_browser": True,
            "news_url": None,
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "extension_manager": "readonly",
        },
    }
    (root / "lab.json").write_text(json.dumps(configuration))
    variables = os.environ | {name: str(path) for name, path in folders.items()}
    with (root / "server.log").open("w") as log:
        process = subprocess.Popen(
            ["jupyter-lab", f"--config={root / 'lab.json'}"],
            cwd=root / "notebooks",
            env=variables | {"TEST_MARK": mark},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

    def address():
        text = (root / "server.log").read_text()
        assert process.poll() is None, text
        return re.search(r"is running at:.*?(http://127\.0\.0\.1\S+)\s", text, re.DOTALL)

    try:
        yield wait_until(address, PATIENCE)[1], root / "notebooks"
    finally:
        process.terminate()
        process.wait(PATIENCE)
        try:
            wait_until(lambda: not marked_processes("TEST_MARK", mark))
        finally:
            for left in marked_processes("TEST_MARK", mark):
                left.kill()


@pytest.fixture(scope="session")
def page(server, tmp_path_factory):
    # With both programs named, selenium downloads nothing.
    browser, driver_program = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser and driver_program, "chromium and chromedriver must be on PATH"
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}":
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver_program)) as driver:
        address, folder = server
        driver.get(address)
        lab = Lab(driver, folder)
        lab.find(".jp-LauncherCard")
        lab.until(lambda: not driver.find_elements(By.ID, "jupyterlab-splash"))
        lab.photograph("launcher", lab.find(".jp-Launcher"))
        lab.command("application:toggle-left-area")
        yield lab


@pytest.fixture
def lab(page):
    page.new_notebook()
    # The toolbar is drawn anew as the kernel arrives.
    page.until(lambda: page.find(f"{NOTEBOOK} .jp-Toolbar-kernelName").text == "Python (xspawn)")
    return page
