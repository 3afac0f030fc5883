"""The samples of the pages that test_manual.py leaves to ./dev docs."""

import re

import pytest

from harness import ROOT
from product.test_manual import PAGES, QUICK_PAGES, check_page, page_name, samples_of

OTHER_PAGES = [page for page in PAGES if page not in QUICK_PAGES and samples_of(page)]


@pytest.mark.parametrize("page", OTHER_PAGES, ids=page_name)
def test_samples_show_what_the_page_shows(xspawn, page):
    check_page(page, xspawn.folder / "notebooks")


def test_the_workflows_name_files_that_exist():
    text = "".join(file.read_text() for file in (ROOT / ".github/workflows").glob("*.yml"))
    paths = re.findall(r"tests/\S+", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
