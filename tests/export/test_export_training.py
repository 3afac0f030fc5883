"""Exported training scripts give their notebooks' models and losses."""

import re
import shutil

import nbformat
import pytest

from export.scripts import agrees, export, passes_ruff, python
from product.test_labs import EXAMPLES

pytestmark = pytest.mark.clean_workers


@pytest.mark.slow
def test_a_trained_model_is_saved_and_the_cell_says_what_went_how(book):
    agrees(
        book,
        "import torch\ntorch.manual_seed(0)\nclass Net(torch.nn.Linear): pass\nx = torch.randn(64, 4)\nnet = Net(4, 1)",
        "opt = torch.optim.SGD(net.parameters(), 0.1)\nfor _ in range(3): net(x).sum().backward(); opt.step()\nlast = _",
        "def f(): return net(x).sum().item(), last",
    )
    wanted = r"last +In\[2\] +a literal.*net +In\[1\] +a file.*x +In\[1\] +its statements.*needs Python 3.*torch 2"
    assert re.search(wanted, book.told, re.DOTALL), book.told
    book.run("xspawn.export(f, 'unchecked.py', check=False)")
    assert python(book.folder, "unchecked.py") == book.run("print(f())").streams
    assert "randn" not in (book.folder / "unchecked.py").read_text()


@pytest.mark.slow
def test_the_ddp_lab_gives_the_reference_script_and_the_notebooks_losses(book):
    shutil.copy(EXAMPLES / "selfcheck.py", book.folder)
    cells = [
        c.source for c in nbformat.read(EXAMPLES / "5-ddp.ipynb", 4).cells if c.cell_type == "code"
    ]
    alone = next(at for at, cell in enumerate(cells) if "reference = " in cell)
    text = export(book, *cells[:alone], cells[alone + 1], name="train")
    book.run(cells[alone])
    passes_ruff(book)
    # The docstring has the versions.
    assert text.split('"""', 2)[2] == (EXAMPLES / "ddp_exported.py").read_text().split('"""', 2)[2]
    for words, losses in [
        (["out.py"], "reference_losses"),
        (
            ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "out.py"],
            "losses_1",
        ),
    ]:
        assert repr(book.value(losses)[-1])[:6] in python(book.folder, *words)


@pytest.mark.libraries
def test_a_trainer_notebook(book):
    text = export(
        book,
        "import torch\nfrom transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed",
        "set_seed(1)\nconfig = BertConfig(vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)\nmodel = BertForSequenceClassification(config)",
        "rows = [{'input_ids': torch.randint(30, (6,)), 'labels': n % 2} for n in range(32)]",
        "def f(steps=4):\n    options = TrainingArguments('runs', max_steps=steps, report_to=[], use_cpu=True, save_strategy='no')\n    return Trainer(model, options, train_dataset=rows).train().training_loss",
    )
    passes_ruff(book)
    book.run("loss = f()", within=240)
    assert python(book.folder, "out.py").split()[-1] == repr(book.value("loss")), text
