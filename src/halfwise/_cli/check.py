"""`halfwise check`."""

import argparse
import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from .._checker import Report, check
from .._checker.api import matcher, mode_names
from .._checker.output.text import printable
from .._checker.session import Progress as OnProgress
from . import factory, hub
from .factory import UsageError
from .outputs import Outputs

_CLEAN, _ERRORS, _USAGE_ERROR, _INTERRUPTED = 0, 1, 2, 130


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    _describe(parser)
    vars(parser)["error"] = _refuse  # one line, without the usage
    options = parser.parse_args(arguments)
    try:
        _validate(options)
        outputs = Outputs(options.json, options.html)
        # Whatever the user's code prints must not end up in a report that is piped.
        with contextlib.redirect_stdout(sys.stderr):
            report = _run(options)
        outputs.deliver(report)
    except UsageError as error:
        _refuse(str(error))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except SystemExit as error:  # its status would be read as the check's
        _refuse(
            f"the code under check called sys.exit({error.code!r}); guard it by `if __name__ == '__main__'`"
        )
    except Exception:  # Python's own status would say that errors were found
        print(*map(printable, traceback.format_exc().rstrip().split("\n")), sep="\n", file=sys.stderr)
        sys.exit(_USAGE_ERROR)
    sys.exit(_CLEAN if report.ok else _ERRORS)


def _refuse(message: str) -> NoReturn:
    print(printable(f"halfwise check: {message}"), file=sys.stderr)
    sys.exit(_USAGE_ERROR)


def _describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FILE.py:FACTORY | MODULE:FACTORY | --hf MODEL) [option ...]"
    parser.epilog = "The exit status is 0 if the target is clean, 1 if it has errors, and 2 for a wrong call."
    add = parser.add_argument
    turns_off: dict[str, Any] = {"action": "store_false", "default": None}  # None leaves it to the factory
    add(
        "factory", nargs="?", help="a function that returns (target, args), or a dict of hw.check's arguments"
    )
    add("--modes", action="append", metavar="MODE,...", help="by default, all but ieee and as-is")
    add("--no-backward", dest="backward", **turns_off, help="check forward alone")
    add("--ignore", action="append", metavar="RULE", help="a kind, a pattern, or kind=overflow,mode=float16")
    add("--loss-scale", type=float, metavar="SCALE", help="multiply the loss, as a GradScaler does")
    add("--optimizer", metavar="NAME", help="take a step with this class of torch.optim, such as AdamW")
    add("--lr", type=float, help="its learning rate")
    add(
        "--no-suggest",
        dest="suggest",
        **turns_off,
        help="do not try cures, such as modules to keep in float32",
    )
    add("--half-default", action="store_true", default=None, help="the half modes set the default dtype too")
    add("--json", metavar="FILE", help="write the report as JSON; - is the standard output")
    add("--html", metavar="FILE", help="write the report as one page; - is the standard output")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("Hugging Face models").add_argument
    add("--hf", metavar="MODEL", help="a name on the hub, or a folder")
    add("--text", action="extend", nargs="+", help="one input each")
    add("--image", action="extend", nargs="+", metavar="FILE", help="one input each")
    add("--audio", action="extend", nargs="+", metavar="FILE.wav", help="one input each")
    add("--plain-cast", action="store_true", help="cast by model.half(), and not as from_pretrained does")


def _validate(options: argparse.Namespace) -> None:
    """Refuse options that do not go together."""
    if (options.factory is None) == (options.hf is None):
        raise UsageError("give one of FILE.py:FACTORY, MODULE:FACTORY and --hf MODEL; see --help")
    if options.hf is None and (options.text or options.image or options.audio or options.plain_cast):
        raise UsageError(
            "--text, --image, --audio and --plain-cast go with --hf; a factory makes its own inputs"
        )
    if options.lr is not None and options.optimizer is None:
        raise UsageError("--lr needs --optimizer, such as --optimizer AdamW")
    if options.optimizer is not None and options.backward is False:
        raise UsageError("--optimizer needs gradients; leave out --no-backward")


def _overrides(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `check` that the command line gives."""
    given = {name: getattr(options, name) for name in ("backward", "suggest", "half_default", "loss_scale")}
    with _arguments_refused():
        if options.modes:
            given["modes"] = mode_names([name.strip() for each in options.modes for name in each.split(",")])
        if options.ignore:
            matcher(given.setdefault("ignore", [_rule(each) for each in options.ignore]))
    if options.optimizer is not None:
        given["optimizer"] = _optimizer(options.optimizer, options.lr)
    return {name: value for name, value in given.items() if value is not None}


def _rule(text: str) -> str | dict[str, str]:
    if "=" not in text:
        return text
    return {name: pattern for name, _, pattern in (part.partition("=") for part in text.split(","))}


def _optimizer(name: str, rate: float | None) -> Any:
    classes = {
        key: each
        for key, each in vars(torch.optim).items()
        if isinstance(each, type) and issubclass(each, torch.optim.Optimizer)
        if key not in ("Optimizer", "LBFGS", "SparseAdam")  # which take no plain step on dense gradients
    }
    found = next((each for key, each in classes.items() if key.lower() == name.lower()), None)
    if found is None:
        raise UsageError(f"cannot check the optimizer {name!r}; choose from {', '.join(sorted(classes))}")
    if rate is not None and not 0 < rate < float("inf"):
        raise UsageError(f"--lr must be positive and finite, but is {rate}")
    settings: dict[str, Any] = {} if rate is None else {"lr": rate}
    return functools.partial(found, **settings)


@contextlib.contextmanager
def _arguments_refused() -> Iterator[None]:
    """Turn `check`'s errors about its arguments, which start with its name, into usage errors."""
    try:
        yield
    except (TypeError, ValueError, MemoryError) as error:
        if not str(error).startswith("check: "):
            raise
        raise UsageError(str(error).removeprefix("check: ")) from None


def _run(options: argparse.Namespace) -> Report:
    overrides = _overrides(options)
    with _progress(options.quiet) as tell:
        tell(0, 0, f"loading {options.hf or options.factory}")
        if options.hf is None:
            arguments, caller = factory.load(options.factory)
        else:
            inputs = {"text": options.text, "image": options.image, "audio": options.audio}
            arguments, caller = hub.load(options.hf, inputs, options.plain_cast), f"{options.hf}:0"
        with _arguments_refused():
            if "ignore" in overrides and arguments.get("ignore") is not None:
                overrides["ignore"].append(matcher(arguments["ignore"]))
            report = check(**{**arguments, **overrides}, _progress=tell, _caller=caller)
    if options.hf is not None:
        report.target = options.hf
    return report


@contextlib.contextmanager
def _progress(quiet: bool) -> Iterator[OnProgress]:
    """A bar on a terminal, and a line for each step in a log."""
    console = Console(stderr=True)
    if quiet:
        yield lambda done, total, name: None
    elif not console.is_interactive:
        yield lambda done, total, name: print(
            f"[{done + 1}/{total}] " * (total > 0) + printable(name), file=sys.stderr, flush=True
        )
    else:
        columns = (
            SpinnerColumn(),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task("", total=None)

            def tell(done: int, total: int, name: str) -> None:
                counts: dict[str, Any] = {"completed": done, "total": total} if total else {}
                bar.update(task, description=printable(name), refresh=True, **counts)

            yield tell
