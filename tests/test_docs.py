import doctest
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_settings_page_is_current():
    page = runpy.run_path(str(ROOT / "docs/settings.py"))["render_page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == page, "run python docs/settings.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_readme_example_recovers_seasonal_medians(tmp_path, monkeypatch):
    (tmp_path / "workflows").symlink_to(ROOT / "workflows")
    monkeypatch.chdir(tmp_path)
    names = {}
    readme = (ROOT / "README.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], names)
    assert names["medians"].sel(dataset="JFK").values.ravel() == pytest.approx([35, 80], abs=5)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_examples_print_what_the_page_shows(page):
    failed, attempted = doctest.testfile(
        str(page), module_relative=False, optionflags=doctest.ELLIPSIS, encoding="utf-8"
    )
    assert attempted and not failed
