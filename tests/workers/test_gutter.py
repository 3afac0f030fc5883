"""The front end's breakpoints, in the kernel and in workers."""

import time

import pytest

from conftest import with_both_kinds
from harness import having_word
from kernel.debug_client import Debugger

pytestmark = pytest.mark.slow

CODE = """def half(n):
    return n / 2
def g(x):
    doubled = [2 * x]
    part = half(x)
    return doubled[0] + part"""


@pytest.fixture
def debugger(kernel):
    attached = Debugger(kernel).attach()
    kernel.run(CODE)
    return attached


def test_the_debugger_stops_shows_variables_and_continues(kernel):
    debugger = Debugger(kernel)
    debugger.ask("initialize", clientID="test", adapterID="python", pathFormat="path")
    debugger.ask("attach")
    code = "def area(side):\n    result = side * side\n    return result\nprint(in_worker(abs, area(-7)))"
    source = {"path": debugger.ask("dumpCell", code=code)["sourcePath"]}
    debugger.ask("setBreakpoints", source=source, breakpoints=[{"line": 3}], sourceModified=False)
    debugger.ask("configurationDone")
    out = kernel.start(code)
    kernel.pump_until(lambda: debugger.stops() or out.idle)
    thread = debugger.stops()[0]["threadId"]
    frame = debugger.ask("stackTrace", threadId=thread)["stackFrames"][0]
    assert (frame["name"], frame["line"], frame["source"]["path"]) == ("area", 3, source["path"])
    scope = debugger.ask("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
    variables = debugger.ask("variables", variablesReference=scope)["variables"]
    assert {each["name"]: each["value"] for each in variables} == {"side": "-7", "result": "49"}
    rendered = debugger.ask("richInspectVariables", variableName="result", frameId=frame["id"])
    assert rendered["data"] == {"text/plain": "49"}
    debugger.ask("continue", threadId=thread)
    assert kernel.finish(out).text == "49\n"
    kernel.run("size = [1, 2]")
    assert "size" in [each["name"] for each in debugger.ask("inspectVariables")["variables"]]
    assert debugger.ask("richInspectVariables", variableName="size")["data"] == {
        "text/plain": "[1, 2]"
    }
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)
    assert kernel.run(code).text == "49\n"
    debugger.ask("initialize", clientID="test", adapterID="python", pathFormat="path")
    debugger.ask("attach")
    assert debugger.ask("debugInfo")["isStarted"]
    assert "".join(each.text for each in kernel.outputs.values()) == "49\n49\n"


@pytest.mark.parametrize(
    ("call", "who", "values"),
    [
        ("with mp.Pool(2) as pool: print(pool.map(g, [2, 4]))", "worker", "24"),
        ("print(list(ProcessPoolExecutor(1).map(g, [2, 4])))", "worker", "24"),
        ("run_process(g, 2)", "Process", "2"),
        ("print(xspawn.launch(lambda: g(int(os.environ['RANK'])), nprocs=2))", "rank", "01"),
        ("%%ranks\ng(int(os.environ['RANK']))", "rank", "01"),
    ],
)
def test_each_worker_stops_in_its_turn(kernel, debugger, call, who, values):
    if call.startswith("%%"):
        kernel.run("%ranks start 2")
    path, out, seen = debugger.mark(CODE, 5), kernel.start(call), []
    while frames := debugger.await_stop(out):
        assert (frames[0]["line"], frames[0]["source"]["path"]) == (5, path)
        assert frames[0]["name"].startswith("g [") and who.lower() in frames[0]["name"].lower()
        seen.append(debugger.variables(frames[0])["x"])
        debugger.go()
    assert "".join(sorted(seen)) == values and out.error is None, out.text


def test_stepping_evaluating_and_removing_a_breakpoint(kernel, debugger):
    kernel.run("pool = mp.Pool(1); pool.map(g, [1]);")
    debugger.mark(CODE, 4, condition="x > 2")
    out = kernel.start("print(pool.map(g, [2, 4, 6], 1))")
    places = []
    for how in "next", "stepIn", "stepOut":
        places.append([(f["name"].split()[0], f["line"]) for f in debugger.await_stop(out)])
        debugger.go(how)
    assert places == [[("g", 4)], [("g", 5)], [("half", 2), ("g", 5)]]
    [frame] = debugger.await_stop(out)
    assert debugger.variables(frame) == {"x": "4", "doubled": "[8]", "part": "2.0"}
    debugger.ask("evaluate", expression="doubled[0] = 100", frameId=frame["id"])
    assert debugger.ask("evaluate", expression="x * 11", frameId=frame["id"])["result"] == "44"
    shown = debugger.ask("richInspectVariables", variableName="part", frameId=frame["id"])
    assert shown["data"] == {"text/plain": "2.0"}
    debugger.mark(CODE)
    debugger.go()
    assert debugger.await_stop(out) is None and out.text == "[5.0, 102.0, 15.0]\n"
    assert kernel.value("pool.apply(sys.gettrace)") is None


@with_both_kinds
def test_a_workers_variables_are_shown_as_the_kernels_are(kernel, debugger):
    code = """import numpy as np, pandas as pd
class Circle:
    shape = property(lambda self: 7)
    def __repr__(self): return "Circle()"
def look():
    odd, grid, frame = Circle(), np.eye(2), pd.DataFrame({"price": [1, 2]})
    return odd"""
    kernel.run(code)
    debugger.mark(code, 7)

    def inside(reference):
        return debugger.ask("variables", variablesReference=reference)["variables"]

    def tree_at_stop(call):
        out = kernel.start(call)
        scopes = debugger.ask("scopes", frameId=debugger.await_stop(out)[0]["id"])["scopes"]
        tree = {
            each["name"]: (each["value"], [c["name"] for c in inside(each["variablesReference"])])
            for each in inside(scopes[0]["variablesReference"])
        }
        debugger.go()
        assert debugger.await_stop(out) is None and out.text == ""
        return tree

    in_kernel = tree_at_stop("look();")
    assert "max" in in_kernel["grid"][1] and "price" in in_kernel["frame"][1]
    assert tree_at_stop("in_worker(look);") == in_kernel


def test_a_stop_in_a_ranks_cell_draws_no_hang_notice_and_yields_to_the_stop_button(
    kernel, debugger
):
    kernel.run("%xspawn config hang_after 1\n%ranks start 1")
    debugger.mark(cell := "%%ranks\nfirst = 1\nsecond = 2", 3)
    out = kernel.start(cell)
    [frame] = debugger.await_stop(out)
    assert frame["line"] == 3 and debugger.variables(frame)["first"] == "1"
    due = time.monotonic() + 4
    kernel.pump_until(lambda: time.monotonic() > due)
    assert "xspawn:" not in out.text
    kernel.manager.interrupt_kernel()
    assert kernel.finish(out).error == "KeyboardInterrupt"
    assert debugger.ask("debugInfo")["stoppedThreads"] == []
    assert kernel.value("xspawn.ranks['first']") == [1]


def test_turning_the_debugger_off_lets_the_workers_go(kernel, debugger):
    debugger.mark(CODE, 4)
    out = kernel.start("print(xspawn.launch(g, [2], nprocs=2))")
    assert debugger.await_stop(out)
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)
    assert "[5.0, 5.0]" in kernel.finish(out).text
    assert kernel.value("in_worker(sys.gettrace)") is None


def test_a_job_says_that_it_cannot_stop(kernel, debugger):
    debugger.mark(CODE, 4)
    out = kernel.run("print(xspawn.launch(g, [2], nprocs=1, detach=True).result())")
    assert "breakpoint at In[1] line 4 cannot stop workers in a job" in out.text


@pytest.mark.extension
def test_the_extension_says_that_it_cannot_stop(start_kernel):
    kernel = start_kernel(name="python3")
    kernel.run("%load_ext xspawn", store_history=False)
    debugger = Debugger(kernel).attach()
    kernel.run(CODE)
    debugger.mark(CODE, 4)
    assert "line 4 cannot stop workers on this kernel" in kernel.run("in_worker(g, 2)").text
    # ipykernel would leave its debugger's processes behind.
    for each in having_word(".*debugpy.*", kernel.processes()):
        each.kill()
