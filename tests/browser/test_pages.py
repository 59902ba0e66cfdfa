"""The HTML reports, as a browser shows them. ci/browser runs this."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[2]
MARKUP = "<img src=x onerror=alert(1)> & <script>alert(2)<!-- " + "long" * 30 + ".shard"
HEADLINES = {
    "clean": "Nothing was found",
    "leak": f"{MARKUP} leaks 8 specs",
    "campaign": "leak-specs",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    text = (ROOT / "workloads/fsdp-foreach-uneven.shard").read_text()
    (folder / MARKUP).write_text(text.replace("foreach=", "fused="))
    (folder / "stored").mkdir()
    shutil.copy(ROOT / "tests/data/report-v1-campaign.json", folder / "stored/report.json")
    for out, status, *words in [
        ("clean", 0, "check", "--cases", "50"),
        ("leak", 1, "leak", MARKUP, "--inject", "scalar-spec-leak"),
        ("campaign", 1, "merge", "stored"),
    ]:
        command = [os.environ["SHARDCHECK"], *words, "--out", out]
        assert subprocess.run(command, cwd=folder, check=False).returncode == status
    words = ["compare", "clean", "leak", "--out", "comparison"]
    assert subprocess.run([os.environ["SHARDCHECK"], *words], cwd=folder, check=False).returncode
    stored = json.loads((folder / "stored/report.json").read_text())
    cases = {"right": 1, "wrong": 1, "refused": 0, "unjudged": 0}
    row = {"name": "nn.functional.binary_cross_entropy", "cells": {"view": "wrong"}, "cases": cases}
    counts = {"seed": 0, "tried": 1, "checked": 1, "unconfirmed": 0}
    stored["ops"] = {**counts, "cases": cases, "table": [row]}
    stored["findings"][0]["ops"] = [row["name"]]
    (folder / "stored/report.json").write_text(json.dumps(stored))
    words = ["merge", "stored", "--out", "ops"]
    assert subprocess.run([os.environ["SHARDCHECK"], *words], cwd=folder, check=False).returncode
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"])


def luminance(colour):
    channels = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return sum(weight * c for weight, c in zip([0.2126, 0.7152, 0.0722], linear, strict=True))


def contrast(one, other):
    darker, lighter = sorted([luminance(one), luminance(other)])
    return (lighter + 0.05) / (darker + 0.05)


def styles(page, selector, name):
    script = "(all, name) => all.map(each => getComputedStyle(each)[name])"
    found = set(page.eval_on_selector_all(selector, script, name))
    assert found, selector
    return found


@pytest.mark.parametrize("width", [360, 1200])
@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", HEADLINES)
def test_a_page_stands_alone_fits_and_is_legible(reports, browser, name, scheme, width):
    page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    address = (reports / name / "report.html").as_uri()
    page.goto(address)

    assert (requests, complaints) == ([address], [])
    assert HEADLINES[name] in page.inner_text("h1")
    assert page.locator("img, script").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.eval_on_selector_all("details", "all => all.forEach(each => each.open = true)")
    charts = page.locator("figure svg").all()
    assert len(charts) >= 5
    assert all(chart.bounding_box()["width"] >= 300 for chart in charts)
    [background] = styles(page, "body", "backgroundColor")
    assert (luminance(background) < 0.5) == (scheme == "dark")
    text = styles(page, "h1, p, dt, th, td, small, strong", "color")
    for colour in text | styles(page, "svg text", "fill"):
        assert contrast(colour, background) >= 4.5, colour
    for colour in styles(page, "svg polyline[stroke-width='2']", "stroke"):
        assert contrast(colour, background) >= 3, colour
    page.close()


@pytest.mark.parametrize(("name", "selector"), [("comparison", "td"), ("ops", ".ops td, .ops a")])
def test_every_cell_of_a_wide_table_is_on_a_phones_screen(reports, browser, name, selector):
    page = browser.new_page(viewport={"width": 360, "height": 800})
    page.goto((reports / name / "report.html").as_uri())
    edges = "all => all.map(each => each.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all(selector, edges)) <= 360
    page.close()
