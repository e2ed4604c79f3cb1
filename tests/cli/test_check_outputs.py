"""`--json` and `--html`: which files may be replaced, and what reaches the standard output."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import halfwise as hw
from tests.cli import factories

RELEASED = {
    f"--{kind}": (Path(__file__).parents[1] / "released" / f"report.{kind}").read_bytes()
    for kind in ("json", "html")
}
REPORT = hw.Report.from_json(RELEASED["--json"])
QUICK = ("--modes", "float16", "--no-backward", "-q")

each_option = pytest.mark.parametrize("option", RELEASED)
posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and devices")


def refusal(command, *arguments):
    """The one line of a call that is refused before its factory runs, which would print a traceback."""
    status, out, err = command("cases.py:raises", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def holds_the_new_report(option, text):
    if option == "--json":
        return hw.Report.from_json(text).target == "square"
    return text.startswith(b"<!DOCTYPE html>") and b"<h1>square</h1>" in text


OTHER_FILES = {
    "source": lambda option: b"import torch\n",
    "blank line": lambda option: b"\n",
    "own JSON": lambda option: b'{"format": "halfwise-report-index", "version": 1}',
    "JSON around a report": lambda option: b'{"run": ' + RELEASED["--json"] + b"}",
    "own page": lambda option: b'<!DOCTYPE html>\n<html lang="en"><head><title>Notes</title></head></html>',
    "page around a report": lambda option: f"<!DOCTYPE html>\n<html>{REPORT._repr_html_()}</html>".encode(),
    "log of reports": lambda option: RELEASED[option] * 2,
    "other kind": lambda option: RELEASED["--html" if option == "--json" else "--json"],
}


@each_option
@pytest.mark.parametrize("name", OTHER_FILES)
def test_another_file_is_kept(command, option, name):
    Path("out").write_bytes(content := OTHER_FILES[name](option))
    assert f"out, which is not an earlier {option[2:].upper()} report" in refusal(command, option, "out")
    assert Path("out").read_bytes() == content


@posix
@each_option
@pytest.mark.parametrize("name", ["cases.py", "cases.py/", "soft", "hard", "absent/../cases.py", "down/../x"])
def test_a_file_is_kept_under_any_name(command, option, name):
    Path("soft").symlink_to("cases.py")
    os.link("cases.py", "hard")
    Path("own_package/inner").mkdir()
    Path("own_package/x").write_text("weights")
    Path("down").symlink_to("own_package/inner")
    assert "would overwrite" in refusal(command, option, name)


@each_option
def test_a_checkpoint_is_not_read_whole(command, option):
    with open("model.pt", "wb") as file:
        file.truncate(2**28)
    refusal(command, option, "cases.py")  # so that imports are not measured
    tracemalloc.start()
    try:
        assert "would overwrite" in refusal(command, option, "model.pt")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@each_option
@pytest.mark.parametrize("earlier", ["empty", "released", "from Windows", "current"])
def test_an_empty_file_or_an_earlier_report_is_replaced(command, option, earlier):
    report = hw.Report("</title></html>" * 100, hw.Thresholds())
    contents = {
        "empty": b"",
        "released": RELEASED[option],
        "from Windows": RELEASED[option].replace(b"\n", b"\r\n"),
        "current": (report.to_json() if option == "--json" else report.to_html()).encode(),
    }
    Path("out").write_bytes(contents[earlier])
    assert command("cases.py:clean", option, "out", *QUICK)[0] == 0
    assert holds_the_new_report(option, Path("out").read_bytes())


@posix
def test_links_to_an_earlier_report(command):
    Path("out").write_bytes(RELEASED["--json"])
    Path("soft").symlink_to("out")
    os.link("out", "backup")
    assert command("cases.py:clean", "--json", "soft", *QUICK)[0] == 0
    assert Path("soft").is_symlink()
    assert holds_the_new_report("--json", Path("out").read_bytes())
    assert Path("backup").read_bytes() == RELEASED["--json"]


@each_option
def test_a_file_that_the_factory_makes_is_kept(command, option):
    status, out, err = command("cases.py:saves", option, "saved", *QUICK)
    assert (status, Path("saved").read_text()) == (2, "weights")
    assert "would overwrite" in err
    assert out.startswith("square against float64")


def test_the_factory_may_change_folder(command, tmp_path):
    Path("own_package/out").write_text("weights")
    assert command("cases.py:moves", "--json", "out", *QUICK)[0] == 0
    assert holds_the_new_report("--json", (tmp_path / "out").read_bytes())
    assert (tmp_path / "own_package/out").read_text() == "weights"


@posix
@each_option
@pytest.mark.parametrize("name", ["loop", "loop/out", "x" * 300, "x/" * 3000 + "x", "cases.py/out"], ids=len)
def test_an_impossible_name_gets_one_line(command, option, name):
    Path("loop").symlink_to("loop")
    assert "cannot write" in refusal(command, option, name)
    assert Path("loop").is_symlink()


@posix
@pytest.mark.parametrize("names", [("out", "soft"), ("-", "-"), ("-", "/dev/stdout")])
def test_each_report_needs_its_own_file(command, names):
    Path("soft").symlink_to("out")
    assert "the same file" in refusal(command, "--json", names[0], "--html", names[1])


@posix
def test_a_pipe_and_a_device_are_written_to(command):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert command("cases.py:clean", "--json", "pipe", "--html", os.devnull, *QUICK)[0] == 0
        assert holds_the_new_report("--json", reader.read())
    assert Path("pipe").is_fifo()


@posix
@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_only_the_report_is_added_to_the_standard_output(tmp_path, name):
    (tmp_path / "log").write_text("earlier\n")
    call = [sys.executable, "-m", "halfwise", "check", f"{factories.__file__}:noisy", "--json", name, *QUICK]
    with (tmp_path / "log").open("a") as log:
        err = subprocess.run(call, stdout=log, stderr=subprocess.PIPE, text=True, check=True).stderr
    first, _, rest = (tmp_path / "log").read_text().partition("\n")
    assert (first, json.loads(rest)["target"]) == ("earlier", "square")
    for source in ("a child", "a descriptor", "C", "the first stream", "a thread", "an exit handler"):
        assert f"from {source}\n" in err
