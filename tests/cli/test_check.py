"""`halfwise check`, in this process except where the process is the point."""

import json

import pytest

import halfwise as hw
from tests.cli import factories
from tests.fresh import run

EARLIER = hw.Report("earlier", hw.Thresholds())


def test_as_a_process(tmp_path):
    options = ("--modes", "float16", "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    finished = run("-m", "halfwise", "check", f"{factories.__file__}:faulty", *options, expect=1)
    report = hw.Report.from_json((tmp_path / "r.json").read_text())
    assert finished.stdout == f"{report}\n"
    assert "[3/3] float16" in finished.stderr
    assert report.errors[0].location == f"{factories.__file__}:{factories.square.__code__.co_firstlineno + 1}"
    assert (tmp_path / "r.html").read_text(encoding="utf-8") == report.to_html()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("cases.py:clean", 0),
        ("own_package.cases:clean", 0),
        ("own_package.cases:faulty", 1),
        ("cases.py:faulty --modes bfloat16,tf32 --modes bf32", 0),
        ("cases.py:faulty --ignore overflow", 0),
        ("cases.py:faulty --ignore kind=overflow,mode=bfloat16", 1),
        ("cases.py:faulty --ignore kind=overflow,mode=float16", 0),
        ("cases.py:clean --loss-scale 1e6 --modes float16", 1),
        ("cases.py:clean --loss-scale 1e6 --modes float16 --no-backward", 0),
        ("cases.py:trains", 0),
        ("cases.py:trains --optimizer adamw --lr 2e-5", 1),
        ("cases.py:broken", 1),
    ],
)
def test_the_status(command, arguments, status):
    assert command(*arguments.split())[0] == status


def test_every_optimizer_on_offer_steps(command):
    names = command("cases.py:trains", "--optimizer", "?")[2].partition("choose from ")[2].strip().split(", ")
    calls = {name: command("cases.py:trains", "--optimizer", name) for name in names}
    assert "AdamW" in calls
    assert [name for name, (status, *_) in calls.items() if status == 2] == ["Muon"]  # for the bias


def test_a_piped_report_is_alone_on_the_standard_output(command):
    _, out, err = command("cases.py:clean", "--json", "-", "--modes", "float16", "-q")
    assert json.loads(out)["ok"] is True
    assert err.startswith("chatter\nsquare against float64")


@pytest.mark.parametrize("terminal", [False, True])
def test_names_stay_text(command, monkeypatch, terminal):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    status, out, err = command("cases.py:named", "--modes", "float16")
    assert status == 1
    assert "in [/bold]\\x1b[2J" in out
    assert "/bold]\\x1b" in err
    assert "\x1b[2J" not in out + err
    assert ("\x1b" in err) == terminal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give one of"),
        ("cases.py:clean --hf x", "give one of"),
        ("cases.py", "as in cases.py:build"),
        ("absent.py:clean", "there is no file absent.py"),
        ("own_package.absent:clean", "there is no module 'own_package.absent'"),
        ("cases.py:absent", "its functions are square, clean"),
        ("cases.py:square", "without arguments"),
        ("cases.py:bare", "but returned function"),
        ("cases.py:misspelt", "the key 'arg'"),
        ("cases.py:uncallable", "target must be a function"),
        ("cases.py:exits", "called sys.exit(0)"),
        ("cases.py:clean --modes fp16", "the modes are"),
        ("cases.py:clean --ignore colour=red", "maps some of kind"),
        ("cases.py:clean --ignore kind=overflw", "the kind 'overflw', which is none of unsupported,"),
        ("cases.py:clean --frobnicate", "unrecognized arguments"),
        ("cases.py:clean --text hello", "go with --hf"),
        ("cases.py:clean --lr 1", "needs --optimizer"),
        ("cases.py:clean --optimizer Eve", "choose from"),
        ("cases.py:trains --optimizer LBFGS", "cannot check the optimizer 'LBFGS'"),
        ("cases.py:trains --optimizer SparseAdam", "cannot check the optimizer 'SparseAdam'"),
        ("cases.py:trains --optimizer Muon", "cannot step on this model: ValueError: Muon"),
        ("cases.py:muon", "cannot step on this model: ValueError: Muon"),
        ("cases.py:clean --html absent/r.html", "make it first"),
        ("cases.py:clean --html own_package", "is a folder"),
        ("cases.py:clean --html cases.py", "would overwrite"),
        ("cases.py:clean --html ./r.json", "the same file"),
        ("--hf ./absent", "there is no folder"),
        ("--hf own_package", "cannot load the configuration"),
        ("--hf own_package --image absent.png", "there is no file absent.png"),
    ],
)
def test_a_wrong_call_gets_one_line(command, tmp_path, arguments, words):
    earlier = EARLIER.to_json(tmp_path / "r.json")
    status, out, err = command(*arguments.split(), "-q", "--json", "r.json")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("halfwise check: ")
    assert words in err
    assert (tmp_path / "r.json").read_text() == earlier


def test_a_failed_run_leaves_the_earlier_report(command, tmp_path):
    earlier = EARLIER.to_html(tmp_path / "r.html")
    status, _, err = command("cases.py:raises", "--html", "r.html")
    assert status == 2
    assert 'raise KeyError("no such data")' in err
    assert command("cases.py:interrupted", "--html", "r.html")[0] == 130
    assert (tmp_path / "r.html").read_text(encoding="utf-8") == earlier
