"""The front end's debugger on the kernel's own code. test_gutter.py has it in workers."""

import asyncio
import os

import pytest

from harness import having_word
from kernel.debug_client import Debugger, JupyterLab

pytestmark = pytest.mark.slow

AREA = """def area(side):
    result = side * side
    result += 1
    return result
print(area(-7))"""
ROUNDS_IN_CI = 3


async def debug_a_cell(kernel):
    async with JupyterLab(kernel) as lab:
        await lab.turn_on()
        await lab.click_gutter(AREA, 3)
        ended = lab.run(AREA)
        assert await lab.show_stop() == (3, {"side": "-7", "result": "49"})
        await lab.press("next")
        assert await lab.show_stop() == (4, {"side": "-7", "result": "50"})
        await lab.press("continue")
        await asyncio.wait_for(ended.wait(), 60)
        await lab.turn_off()
        assert lab.printed == "50\n"


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.soak] * (n >= ROUNDS_IN_CI)) for n in range(200)]
)
def test_a_new_kernel_answers_jupyterlab_at_its_first_stop(start_kernel, number):
    # The more globals there are, the longer each inspectVariables request is under way.
    prelude = f"globals().update({{f'name{{n}}': [n] for n in range({number % 5 * 50})}})"
    asyncio.run(debug_a_cell(start_kernel(prelude)))


@pytest.fixture(params=["xspawn", "python3"])
def debugger(start_kernel, request):
    """What these tests require is what ipykernel does."""
    kernel = start_kernel(prelude="", name=request.param)
    yield Debugger(kernel).attach()
    if request.param == "python3":  # ipykernel would leave its debugger's processes behind.
        for each in having_word(".*debugpy.*", kernel.processes()):
            each.kill()


def by_name(body):
    return {each["name"]: each for each in body["variables"]}


def test_the_panel_expands_globals_and_a_stop_is_on_the_marked_line(debugger):
    def expand(variable):
        return by_name(debugger.ask("variables", variablesReference=variable["variablesReference"]))

    kernel = debugger.kernel
    kernel.run("import json\nsettings = {'sizes': [3, 4]}")
    shown = by_name(debugger.ask("inspectVariables"))
    assert "In" not in shown and "debugpy" not in shown
    assert expand(expand(shown["settings"])["'sizes'"])["1"]["value"] == "4"
    assert "json" in [each["name"] for each in debugger.ask("modules")["modules"]]

    # IPython drops a cell's leading empty lines, but the gutter counts them.
    code = "\n\ndef f():\n    first = [5]\n    second = 2\n    third = 3\nf()"
    path = debugger.mark(code, 5)
    assert debugger.ask("source", source={"path": path}, sourceReference=0)["content"] == code
    out = kernel.outputs[kernel.client.execute(code)]
    frames = debugger.await_stop(out)
    assert [(each["name"], each["line"]) for each in frames[:2]] == [("f", 5), ("<module>", 7)]
    assert debugger.variables(frames[0]) == {"first": "[5]"}
    assert debugger.thread in debugger.ask("debugInfo")["stoppedThreads"]
    names = {"srcVariableName": "first", "dstVariableName": "kept"}
    debugger.ask("copyToGlobals", srcFrameId=frames[0]["id"], **names)
    debugger.go()
    kernel.finish(out)
    assert kernel.value("kept") == [5]


def test_stepping_enters_a_library_and_never_the_kernel(debugger):
    kernel = debugger.kernel
    kernel.run("import colorsys")
    debugger.mark(code := "colorsys.rgb_to_yiq(1, 1, 1)\nprint(1)", 1)
    out, files = kernel.start(code), set()
    while frames := debugger.await_stop(out):
        files.add(os.path.basename(frames[0]["source"]["path"]))
        debugger.go("continue" if frames[0]["line"] == 2 else "stepIn")
    assert len(files) == 2 and "colorsys.py" in files and out.text == "1\n"


@pytest.mark.parametrize("step", ["next", "stepIn"])
def test_stepping_past_a_cells_end_finishes_it(kernel, step):
    debugger = Debugger(kernel).attach()
    debugger.mark(code := "a = 1\nprint(a)", 2)
    out = kernel.start(code)
    assert [each["name"] for each in debugger.await_stop(out)] == ["<module>"]
    debugger.go(step)
    assert debugger.await_stop(out) is None and out.text == "1\n"


def test_a_debugger_that_has_died_leaves_the_kernel_answering(kernel):
    debugger = Debugger(kernel).attach()
    for each in having_word(".*debugpy.*", kernel.processes()):
        each.kill()
    debugger.ask("threads", ok=False)
    debugger.ask("disconnect", ok=False)
    assert not debugger.ask("debugInfo")["isStarted"]
    assert kernel.value("6 * 7") == 42
