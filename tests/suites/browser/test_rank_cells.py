"""Input, widgets and completion in the cells of persistent ranks."""

import re

import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from browser.lab import NOTEBOOK

pytestmark = pytest.mark.progress


def test_a_ranks_cell_has_magics_input_widgets_and_completion(lab):
    lab.run("%ranks start 2")
    cell = lab.start("""
        %%ranks
        import ipywidgets, os
        answer_of_user = input("Value? ") if os.environ["RANK"] == "1" else "3"
        %time pass
        display(bar := ipywidgets.IntProgress(max=10))
        bar.value = int(answer_of_user)
    """)
    lab.find(".jp-Stdin-input", cell).send_keys("8", Keys.ENTER)
    widths = lambda: {
        each.get_attribute("style") for each in cell.find_elements(By.CSS_SELECTOR, ".progress-bar")
    }
    lab.until(lambda: sorted(re.findall(r"width: (\d+)%", str(widths()))) == ["30", "80"])
    lab.photograph("ranks", lab.finish(cell))
    last = lab.driver.find_elements(By.CSS_SELECTOR, f"{NOTEBOOK} .jp-Cell .cm-content")[-1]
    last.send_keys("%%ranks", Keys.ENTER, "answer_of", Keys.TAB)
    assert "answer_of_user" in lab.find(".jp-Completer-item").text
    last.send_keys(Keys.ESCAPE)


def test_a_ranks_widgets_answer_the_mouse_and_a_slider_steers_its_loop(lab):
    lab.run("%ranks start 1")
    cell = lab.run("""
        %%ranks
        import ipywidgets as w, time, xspawn
        rate, button, log = w.IntSlider(10), w.Button(description="Read"), w.Output()
        @button.on_click
        def read(_):
            with log: print("the rank reads", rate.value)
        display(rate, button, log)
    """)
    handle = lab.find(".noUi-handle", cell)
    handle.send_keys(*[Keys.ARROW_RIGHT] * 5)
    lab.until(lambda: lab.find(".widget-readout", cell).text == "15")

    def has_read_it():
        lab.find(".jupyter-button", cell).click()
        return "the rank reads 15" in lab.output(cell)

    lab.until(has_read_it)
    loop = lab.start("""
        %%ranks
        print("training")
        while rate.value != 14 and not xspawn.stopping(): time.sleep(0.01)
        print("steered")
    """)
    lab.await_output(loop, "training")
    handle.send_keys(Keys.ARROW_LEFT)
    lab.await_output(loop, "steered")
    lab.finish(loop)
    lab.run("%ranks stop")
    lab.until(lambda: not lab.find(".jupyter-button", cell).is_enabled())
