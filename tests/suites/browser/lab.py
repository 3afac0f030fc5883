"""Drives JupyterLab in a browser."""

import os
import re
import textwrap
from pathlib import Path

from selenium.common.exceptions import StaleElementReferenceException, TimeoutException
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import WebDriverWait

PATIENCE = 240
NOTEBOOK = ".jp-NotebookPanel:not(.lm-mod-hidden)"


class Lab:
    """Does what a user does, with the mouse and keys. Only a cell's text is put in by script."""

    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder
        self.screenshots = Path(os.environ.get("SCREENSHOTS", folder.parent))
        self.screenshots.mkdir(parents=True, exist_ok=True)

    def until(self, condition):
        ignored = [StaleElementReferenceException]
        try:
            return WebDriverWait(self.driver, PATIENCE, 0.2, ignored).until(lambda _: condition())
        except TimeoutException:
            self.driver.save_screenshot(self.screenshots / "stuck.png")
            raise

    def find(self, selector, within=None):
        def visible():
            found = (within or self.driver).find_elements(By.CSS_SELECTOR, selector)
            return next((each for each in found if each.is_displayed()), None)

        return self.until(visible)

    def script(self, text, *arguments):
        start = "const app = window.jupyterapp, panel = app?.shell.currentWidget;"
        return self.driver.execute_script(start + text, *arguments)

    def command(self, name, **arguments):
        self.script("app.commands.execute(arguments[0], arguments[1])", name, arguments)

    def await_idle(self):
        self.until(
            lambda: self.script("""
                const kernel = panel.sessionContext?.session?.kernel;
                return kernel?.status == "idle" && kernel.connectionStatus == "connected";
            """)
        )

    def new_notebook(self):
        self.command("launcher:create")
        self.find('.jp-LauncherCard[data-category="Notebook"][title="Python (xspawn)"]').click()
        self.find(f"{NOTEBOOK} .jp-Cell")
        self.await_idle()

    def press(self, command):
        button = f'{NOTEBOOK} .jp-Toolbar [data-command="{command}"]'
        self.until(lambda: self.find(button).click() is None)

    def start(self, code):
        cell = self.driver.find_elements(By.CSS_SELECTOR, f"{NOTEBOOK} .jp-Cell")[-1]
        self.script("arguments[0].scrollIntoView({block: 'center'})", cell)
        self.find(".cm-content", cell).click()
        source = textwrap.dedent(code).strip()
        self.script("panel.content.activeCell.model.sharedModel.setSource(arguments[0])", source)
        self.find(".cm-content", cell).send_keys(Keys.SHIFT, Keys.ENTER)
        return cell

    def finish(self, cell):
        self.until(lambda: re.search(r"\d", self.find(".jp-InputPrompt", cell).text))
        self.await_idle()
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def output(self, cell):
        return cell.find_element(By.CSS_SELECTOR, ".jp-OutputArea").text

    def await_output(self, cell, pattern, times=1):
        self.until(lambda: len(re.findall(pattern, self.output(cell))) >= times)

    def set_theme(self, theme):
        self.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        self.find(f'body[data-jp-theme-name="JupyterLab {theme}"]')
        self.until(lambda: not self.driver.find_elements(By.ID, "jupyterlab-splash"))

    def photograph(self, name, cell):
        for theme in "Dark", "Light":
            self.set_theme(theme)
            self.script("arguments[0].scrollIntoView()", cell)
            assert self.driver.save_screenshot(self.screenshots / f"{name}-{theme.lower()}.png")
