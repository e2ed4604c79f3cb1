"""JSON, the page, and names that must stay text."""

import itertools
import json
import math
import os
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch import nn

import halfwise as hw

STORED = Path(__file__).with_name("report_version_1.json")
NAME = "<script>alert(1)</script>\"' onload=x [bold red]&amp;\x1b[2J\u202e\ud800\nerror: forged"


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)  # <b>not bold</b>


def overflowing(name="wide"):
    wide = nn.Linear(4, 4)
    wide.weight.data = 1000 * torch.eye(4)
    model = nn.Sequential()
    model.add_module(name, wide)
    model.add_module("norm", nn.LayerNorm(4))
    return hw.check(model, 100 * torch.randn(8, 4), modes=["float16", "bfloat16"])


def strictly(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.open, self.text, self.style = [], [], "", ""
        self.feed(html)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self.open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] == ["style"]:
            self.style += data
        else:
            self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def test_json_is_strict_and_reads_back():
    report = overflowing(NAME)
    report.findings[0].values.update(low=-math.inf, high=math.inf)
    stored = strictly(report.to_json())
    assert (stored["format"], stored["version"], stored["ok"]) == ("halfwise-report", 1, False)
    assert stored["outcomes"]["float16"]["forward"] == {"status": "error", "error": "Infinity"}
    again = hw.Report.from_json(report.to_json())
    assert again == report
    assert (str(again), again.to_html()) == (str(report), report.to_html())

    report.findings[0].values["odd"] = math.nan
    report.target = "Infinity"
    again = hw.Report.from_json(json.dumps(strictly(report.to_json())))
    assert math.isnan(again.findings[0].values["odd"])
    assert again.target == "Infinity"


def test_a_stored_report_of_version_1_still_opens():
    report = hw.Report.from_json(STORED.read_text())
    assert not report.ok
    assert report.outcomes["float16"]["forward"].error == math.inf
    first = report.errors[0]
    assert (first.kind, first.module, first.location.file, first.location.line) == (
        "overflow",
        "wide",
        "net.py",
        13,
    )
    assert (report.suggestions[0].patterns, report.suggestions[0].passes) == (("wide",), True)
    assert "return self.norm(self.wide(x))" in str(report)
    assert "return self.norm(self.wide(x))" in Page(report.to_html()).text

    def keys(value, path=""):
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        )
        return {path}.union(*(keys(item, f"{path}/{key}") for key, item in items))

    assert keys(strictly(STORED.read_text())) <= keys(strictly(report.to_json()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(version=2), "has version 2.*upgrade"),
        (lambda stored: stored["outcomes"]["float16"].pop("backward"), "has no 'backward'"),
        (lambda stored: stored.pop("format"), "not a halfwise report"),
        (lambda stored: stored["findings"][0].pop("op"), r"report.findings\[0\] has no 'op'"),
        (lambda stored: stored["findings"][0].update(severity="x><b"), "severity cannot be"),
        (lambda stored: stored["findings"][0].update(location="nowhere"), "location cannot be"),
        (lambda stored: stored["layers"][0].update(largest="big"), "largest cannot be 'big'"),
        (lambda stored: stored["layers"][0].update(largest=True), "largest cannot be True"),
        (lambda stored: stored["findings"][0].update(location="a:" + "9" * 5000), "location cannot be"),
        (lambda stored: stored.update(version=True), "version cannot be True"),
        (lambda stored: stored.update(findings={}), "findings cannot be {}"),
        (lambda stored: stored["thresholds"].update(lost_bits=-1), "must be positive"),
    ],
)
def test_a_damaged_report_is_refused(change, message):
    stored = json.loads(STORED.read_text())
    change(stored)
    with pytest.raises(ValueError, match=message):
        hw.Report.from_json(json.dumps(stored))


@pytest.mark.parametrize("key", ["largest", "extra_bytes", "operator_eps"])
@pytest.mark.parametrize("number", ["1e999", "-1e999", "9" * 400, "9" * 5000], ids=len)
def test_a_number_too_large_for_a_float_is_refused(key, number):
    text = re.sub(rf'"{key}": [^,]+', f'"{key}": {number}', STORED.read_text())
    with pytest.raises(ValueError, match="too large for a float"):
        hw.Report.from_json(text)


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deep_nesting_is_refused(opening, closing):
    # Just under the limit, the text parses and the error's own message must not recurse.
    for depth in (*range(800, 1000), 100_000):
        nest = opening * depth + "0" + closing * depth
        with pytest.raises(ValueError, match=r"nested too deeply|target cannot be"):
            hw.Report.from_json(f'{{"format": "halfwise-report", "version": 1, "target": {nest}}}')


def test_a_path_is_not_a_report():
    with pytest.raises(ValueError, match="takes a report's text"):
        hw.Report.from_json(str(STORED))


def test_the_page_of_a_function():
    report = hw.check(rms_norm, 300 + torch.randn(4, 64), modes=["float16", "bfloat16"])
    page = Page(report.to_html())
    line = rms_norm.__code__.co_firstlineno + 1
    assert re.search(rf'class="hw-here"><span>{line}</span> +return x \* torch.rsqrt', report.to_html())
    assert "<b>not bold</b>" in page.text
    assert all(
        words in page.text for words in (f"pow:{line}", "float16 max", "not finite", report.errors[0].hint)
    )

    # Bars reach above the limit's line just where the values are out of range.
    forward = Page(re.search(r'<svg class="hw-plot".*?</svg>', report.to_html()).group())
    limit = min(float(each["y1"]) for each in forward.all("line") if each.get("stroke-dasharray") == "4 3")
    above = [float(each["y"]) < limit for each in forward.all("rect") if "fill" in each]
    assert above == [each.largest > 65504 for each in report.operators if each.phase == "forward"]
    assert set(above) == {True, False}


def test_the_page_of_hundreds_of_modules():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(150)]
    report = hw.check(nn.Sequential(*blocks), torch.randn(2, 4), modes="bfloat16", backward=False)
    page = Page(report.to_html())
    assert sum(each.get("class") == "hw-column" for each in page.all("rect")) == 300
    assert len(page.all("polyline")[0]["points"].split()) == 300
    labels = [
        float(each["transform"].split("(")[1].split()[0]) for each in page.all("text") if "transform" in each
    ]
    assert len(labels) > 10
    assert min(b - a for a, b in itertools.pairwise(labels)) > 18


def test_the_page_fetches_nothing_and_styles_only_itself():
    report = overflowing()
    page, inline = Page(report.to_html()), Page(report._repr_html_())
    assert not any({"src", "href", "id"} & attributes.keys() for _, attributes in page.elements)
    assert not re.search(r"url\(|@import|https?:|<script", report.to_html())
    assert not inline.all("html") + inline.all("body")
    assert inline.elements[0][1]["class"].startswith("halfwise-report ")
    selectors = [each for rule in re.findall(r"([^{}]+)\{", inline.style) for each in rule.strip().split(",")]
    assert selectors
    assert all(each.split()[0] == ".halfwise-report" for each in selectors)


def test_names_stay_text():
    report, plain = overflowing(NAME), Page(overflowing().to_html())
    report.target, report.remarks = NAME, [NAME]
    page = Page(report.to_html())
    assert {tag for tag, _ in page.elements} == {tag for tag, _ in plain.elements}
    assert not any("onload" in attributes for _, attributes in page.elements)
    for text in (page.text, str(report)):
        assert "<script>alert(1)</script>\"' onload=x [bold red]&amp;\\x1b[2J\\u202e\\ud800" in text
        assert all(each.isprintable() or each == "\n" for each in text)
        assert "\nerror: forged" not in text


def test_a_failure_in_float32_has_a_page():
    report = hw.check(lambda x: x @ x, torch.randn(2, 3))
    assert "cannot be multiplied" in Page(report.to_html()).text
    assert hw.Report.from_json(report.to_json()) == report


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    report, path, link = hw.Report.from_json(STORED.read_text()), tmp_path / "report", tmp_path / "link"
    path.write_text("earlier")
    path.chmod(0o640)
    link.symlink_to(path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        with pytest.raises(OSError, match=r"No space.*link"):
            report.to_json(link)
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)
    assert report.to_html(link) == path.read_text(encoding="utf-8")
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_a_loop_of_links_is_named(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=r"symbolic links.*loop"):
        hw.Report("target", hw.Thresholds()).to_json(tmp_path / "loop")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_device_is_named():
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        hw.Report("target", hw.Thresholds()).to_json("/dev/full")
