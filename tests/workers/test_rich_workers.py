"""Widgets, figures and labels from workers."""

import re

import pytest

from conftest import with_clean_workers

pytestmark = pytest.mark.slow

WIDGET = "application/vnd.jupyter.widget-view+json"


def states(out, model):
    return [
        m["data"]["state"] for m in out.contents("comm_open", "comm_msg") if m["comm_id"] == model
    ]


def test_a_workers_widget_is_live(either):
    out = either.run("""
        def count():
            import ipywidgets
            display(bar := ipywidgets.IntProgress(max=50), ipywidgets.Image(value=b"\\x00\\xff"))
            for _ in range(50):
                bar.value += 1
        in_worker(count)
    """)
    model = next(data[WIDGET]["model_id"] for data in out.displays if WIDGET in data)
    assert (states(out, model)[0]["max"], states(out, model)[-1]["value"]) == (50, 50)
    opened = [m for m in out.messages if m["msg_type"] == "comm_open"]
    assert {m["metadata"]["version"][0] for m in opened} == {"2"}
    assert [b"\x00\xff"] in [list(map(bytes, m["buffers"])) for m in opened]
    assert not out.contents("comm_close")


def test_a_fork_moves_the_notebooks_widget(kernel):
    kernel.run("import ipywidgets\nbar = ipywidgets.IntProgress()\ndef advance(): bar.value = 7")
    out = kernel.run("run_process(advance);")
    assert states(out, kernel.value("bar.model_id")) == [{"value": 7}], out.text


def test_open_figures_show_in_the_notebooks_format(either):
    either.run("import matplotlib.pyplot as plt\ndef draw(): plt.plot([1, 2])")
    kinds = lambda out: [k for data in out.displays for k in data if "image" in k]
    assert kinds(either.run("xspawn.launch(draw, nprocs=2);")) == ["image/png"] * 2
    either.run("%config InlineBackend.figure_format = 'svg'")
    assert kinds(either.run("in_worker(lambda: (draw(), plt.show()));")) == ["image/svg+xml"]
    either.run("draw()")
    either.run("%config InlineBackend.figure_format = 'retina'")
    [shown] = either.run("in_worker(lambda: (draw(), plt.show()));").contents("display_data")
    assert "width" in shown["metadata"]["image/png"]
    assert (
        kinds(either.run("figures = xspawn.launch(plt.figure, nprocs=1); plt.close('all')")) == []
    )


@with_clean_workers
def test_a_plain_worker_imports_none_of_this(kernel):
    loaded = kernel.value("in_worker(lambda: list(sys.modules))")
    assert not {"IPython", "comm", "ipywidgets", "bdb"} & {*loaded}


def test_each_display_follows_its_label_and_the_first_line_has_one(either):
    out = either.run("""
        def speak():
            time.sleep(int(rank := os.environ["RANK"]))
            print("line of", rank)
            display({"text/plain": f"table of {rank}"}, raw=True)
        xspawn.launch(speak, nprocs=2);
    """)
    for rank in 0, 1:
        assert f"[rank {rank}] line of {rank}\n" in out.text
        assert f"[rank {rank}] \ntable of {rank}" in out.text


@pytest.mark.parametrize(
    "call",
    [
        "pool.map(speak, [1, 0], 1)",
        "list(pool.imap(speak, iter([1, 0])))",
        "[each.get() for each in [pool.apply_async(speak, [n]) for n in (1, 0)]]",
        "list(executor.map(speak, [1, 0]))",
    ],
)
def test_a_line_has_its_label_although_the_other_worker_is_idle_by_then(notebook, call):
    notebook.run("def speak(seconds): time.sleep(seconds / 3); print(end='late\\n' * seconds)")
    out = notebook.run(f"with mp.Pool(2) as pool, ProcessPoolExecutor(2) as executor: {call};")
    assert re.fullmatch(r"\[worker \d\] late\n", out.text)


@pytest.mark.parametrize(
    "starts",
    [
        "made = [mp.Process(target=speak) for _ in 'ab']\nfor each in made: each.start(); time.sleep(0.3)",
        "made = []\nfor _ in 'ab': made.append(mp.Process(target=speak)); made[-1].start()",
        "made = [mp.Pool(2, speak)]; made[0].close()",
    ],
    ids=["made first", "in a loop", "initializer"],
)
def test_the_first_of_two_processes_labels_its_first_line(notebook, starts):
    notebook.run("def speak(): print('early'); time.sleep(0.1)")
    lines = notebook.run(f"{starts}\nfor each in made: each.join()").text.splitlines()
    assert [bool(re.fullmatch(r"\[.*\] early", line)) for line in lines] == [True, True], lines


def test_nested_bars_keep_their_order_and_follow_the_output(notebook):
    out = notebook.run("""
        from tqdm.auto import trange
        def train():
            for epoch in trange(4, desc="outer"):
                for _ in trange(3, desc="inner", leave=False, mininterval=0):
                    time.sleep(0.06)
                print("line\\n" * 15)
        in_worker(train)
    """)
    drawn = [data["text/plain"] for data in out.displays]
    assert {tuple(re.findall("outer|inner", text)) for text in drawn if "outer" in text} <= {
        ("outer",),
        ("outer", "inner"),
    }
    assert any("inner" in text for text in drawn) and len(out.contents("display_data")) >= 3


def luminance(colour):
    parts = [(c / 255 / 12.92 if c < 11 else ((c / 255 + 0.055) / 1.055) ** 2.4) for c in colour]
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), parts, strict=True))


def test_a_report_has_no_colour_but_one_with_its_own_background(notebook):
    raw = notebook.run("run_process(lambda: [0][1] if 'a' else None);").raw
    colours = {*re.findall(r"\x1b\[([\d;]+)m", raw)} - {"1", "22", "39;49"}
    [numbers] = [[int(n) for n in each.split(";")] for each in colours]
    assert (luminance(numbers[2:5]) + 0.05) / (luminance(numbers[7:]) + 0.05) >= 4.5


def test_explain_marks_a_name_that_is_only_in_a_string(notebook):
    notebook.run("secret = (n for n in 'ab')\ndef visit(): print('secret')")
    text = notebook.run("%xspawn explain visit").text
    assert "only a word in a string" in text and "cannot be sent" not in text


@pytest.mark.libraries
@pytest.mark.parametrize(
    "either", [pytest.param("xspawn", marks=pytest.mark.mainstream), "python3"], indirect=True
)
def test_plotly_and_transformers_show_what_they_do_in_a_notebook(either):
    either.run("import plotly.graph_objects as go\ndef draw(): go.Figure(go.Bar(y=[1, 2])).show()")
    for call in "in_worker(draw)", "xspawn.launch(draw, nprocs=1)":
        assert any("application/vnd.plotly.v1+json" in data for data in either.run(call).displays)
    out = either.run(
        """
        import torch, transformers
        class Net(torch.nn.Linear):
            def forward(self, x, labels): return {"loss": (super().forward(x) - labels).square().mean()}
        def train():
            data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 16
            options = transformers.TrainingArguments("out", max_steps=4, logging_steps=2, report_to=[], use_cpu=True, save_strategy="no")
            transformers.Trainer(Net(2, 1), options, train_dataset=data).train()
        xspawn.launch(train, nprocs=2);
    """,
        within=240,
    )
    assert any("Training Loss" in data.get("text/html", "") for data in out.displays)
    assert "'loss':" not in out.streams


def test_a_jobs_finished_bar_is_no_error_and_leaves_no_empty_display(xspawn, kernel):
    kernel.run("import tqdm\ndef count(): [time.sleep(0.1) for _ in tqdm.trange(15)]")
    out = kernel.run("xspawn.attach(xspawn.launch(count, nprocs=1, detach=True).id);")
    assert [each["name"] for each in out.contents("stream") if "15/15" in each["text"]] == [
        "stdout"
    ]
    assert all(out.displays)
