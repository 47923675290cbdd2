import html
import json
import os
import re
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from fieldfit.analysis import report

PROBE_SCRIPT = """<script>addEventListener("load", async () => {
  const filter = document.getElementById("filter");
  const images = [...document.images];
  images.forEach((image) => (image.loading = "eager"));
  const broken = (await Promise.allSettled(images.map((image) => image.decode())))
    .filter((outcome) => outcome.status == "rejected").length;
  filter.value = "東";
  filter.dispatchEvent(new Event("input"));
  document.body.dataset.found = JSON.stringify({
    title: document.title,
    images: images.length,
    broken,
    visible: [...document.querySelectorAll("#runs tbody tr")]
      .filter((row) => row.offsetHeight).map((row) => row.cells[0].textContent),
  });
})</script>"""


def test_report_has_the_failures_the_scores_and_the_workflow(results, command, tmp_path):
    path = tmp_path / "report.html"
    assert command("report", results.path, "-o", path)[0] == 0
    page = path.read_text("utf-8")
    assert "27 runs: 18 done, 9 failed." in page
    assert results.table()["message"][0] in html.unescape(page)
    assert page.count("data:image/svg") == 1 + 2 * 2
    assert page.count("data:image/png") == 2
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    workflow = YAML(typ="safe").load(html.unescape(re.search("<pre>(.*)</pre>", page, re.S)[1]))
    assert workflow["sweep"]["prior.length"] == [20, 0.01, 0.3]


def test_report_tolerates_missing_density(sweep, tmp_path):
    results = sweep()
    shutil.rmtree(results.path / "details/pack")
    results.report(tmp_path / "report.html")
    assert "lost or damaged" in (tmp_path / "report.html").read_text("utf-8")


@pytest.fixture(scope="module")
def hostile_names_page(hostile_names, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "odd.html"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "MAX_FIGURES", 1)
        hostile_names[0].report(path)
    return path


def test_hostile_names_stay_text(hostile_names_page):
    page = hostile_names_page.read_text("utf-8")
    assert (page.count("<script>"), page.count("<i>"), page.count("\x1b")) == (1, 0, 0)
    assert "&lt;script&gt;" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_images_load_and_filter_works_in_browser(hostile_names_page, tmp_path):
    (probed := tmp_path / "probed.html").write_text(
        hostile_names_page.read_text("utf-8") + PROBE_SCRIPT, "utf-8"
    )
    options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *options, "--virtual-time-budget=5000", "--dump-dom", probed.as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    found = json.loads(html.unescape(re.search('data-found="(.*?)"', page)[1]))
    assert found == {"title": "out.zarr · fieldfit", "images": 7, "broken": 0, "visible": ["東京"]}
