"""The front end's messages reach the widgets of ranks and workers."""

from collections import defaultdict

import pytest

from conftest import with_both_kinds

pytestmark = pytest.mark.slow


class Page:
    """The state of each widget, as a front end has it."""

    def __init__(self, kernel):
        self.kernel = kernel

    def states(self):
        messages = [m for out in self.kernel.outputs.values() for m in out.messages]
        found = defaultdict(dict)
        for message in sorted(messages, key=lambda each: each["header"]["date"]):
            if message["msg_type"] in ("comm_open", "comm_msg"):
                content = message["content"]
                found[content["comm_id"]].update(content["data"].get("state", {}))
        return found

    def find(self, **wanted):
        """Wait for a widget with this state, and return its id."""

        def matching():
            return [key for key, state in self.states().items() if wanted.items() <= state.items()]

        self.kernel.pump_until(matching, 30)
        return matching()[0]

    def _send(self, widget, data):
        message = self.kernel.client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self.kernel.client.shell_channel.send(message)
        # A widget sends nothing further until the kernel has acknowledged this.
        self.kernel.finish(self.kernel.outputs[message["header"]["msg_id"]], 30)

    def set(self, widget, **state):
        self._send(widget, {"method": "update", "state": state, "buffer_paths": []})

    def click(self, widget):
        self._send(widget, {"method": "custom", "content": {"event": "click"}})


def printed(*texts):
    return [{"output_type": "stream", "name": "stdout", "text": text} for text in texts]


def test_an_idle_rank_answers_its_widgets(either):
    page = Page(either)
    either.run("%ranks start 2")
    out = either.run("""
        %%ranks
        import ipywidgets as w
        rank, clicks = os.environ["RANK"], 0
        slider, button = w.IntSlider(10, description=rank), w.Button(description=f"go {rank}")
        log = w.Output()
        @button.on_click
        def count(_):
            global clicks
            clicks += 1
            with log:
                print("clicked on", rank, "at", slider.value)
        display(slider, button, log)
    """)
    page.set(page.find(description="1", disabled=False), value=15)
    page.click(page.find(description="go 1"))
    page.find(outputs=printed("clicked on 1 at 15\n"))
    assert either.value("xspawn.ranks['slider.value, clicks']") == [(10, 0), (15, 1)]
    assert "clicked" not in out.streams

    either.run("""
        %%ranks 0
        @w.interact(size=(0, 9))
        def draw(size=2):
            print("size", size)
            return 12 // size
    """)
    result = {"output_type": "display_data", "data": {"text/plain": "4"}, "metadata": {}}
    page.set(size := page.find(description="size"), value=3)
    page.find(outputs=[*printed("size 3\n"), result])
    page.set(size, value=0)
    either.pump_until(lambda: "ZeroDivisionError" in str(page.states()))
    assert "source.py" not in str(page.states())

    out = either.run("""
        %%ranks 0
        w.Button(description="leave").on_click(sys.exit)
        w.Button(description="dawdle").on_click(lambda _: (print("begun"), time.sleep(600)))
    """)
    page.click(page.find(description="leave"))
    page.click(page.find(description="dawdle"))
    either.pump_until(lambda: "begun" in out.text, 30)
    stopped = either.interrupt_when(
        "%%ranks\ntime.sleep(0.3); print('up')", lambda o: "up" in o.text
    )
    assert stopped.error == "KeyboardInterrupt" and "cannot be freed" not in stopped.text
    assert either.value("xspawn.ranks['clicks']") == [0, 1]
    either.run("%ranks stop")
    page.find(description="go 0", disabled=True)


STEERED = """
import ipywidgets as w
def train(ask):
    display(rate := w.FloatSlider(1.0, description=ask.__name__))
    while rate.value:
        ask(); time.sleep(0.01)
    print("steered")
"""


def test_a_slider_steers_a_loop_while_the_cell_waits_for_it(either):
    page = Page(either)
    either.run(STEERED)
    either.run("%ranks start 1")
    for code in (
        "%%ranks\ntrain(xspawn.stopping)",
        "xspawn.launch(train, [xspawn.report], nprocs=1)",
    ):
        out = either.start(code)
        name = "stopping" if "ranks" in code else "report"
        page.set(page.find(description=name, disabled=False), value=0.0)
        assert "steered" in either.finish(out, 30).text
    page.find(description="report", disabled=True)


@with_both_kinds
def test_a_pools_widget_works_only_during_a_task_that_reports(kernel):
    page = Page(kernel)
    kernel.run(STEERED + "pool = mp.Pool(1)")
    kernel.run("pool.apply(lambda: display(w.Button(description='deaf')))")
    assert page.states()[page.find(description="deaf")]["disabled"] is True
    out = kernel.start("pool.apply(train, [xspawn.report])")
    page.set(page.find(description="report", disabled=False), value=0.0)
    assert "steered" in kernel.finish(out, 30).text
    page.find(description="report", disabled=True)
