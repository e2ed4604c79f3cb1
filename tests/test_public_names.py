from pathlib import Path

import pytest

import halfwise as hw
from tests.fresh import run_python


def test_names_that_load_on_first_use_are_listed_before_it():
    run_python(
        """
        import sys, halfwise as hw
        assert {*hw.__all__, "nn", "testing"} <= set(dir(hw))
        assert not {"halfwise._checker", "halfwise.nn", "halfwise.compat.apex"} & sys.modules.keys()
        assert "apex" in dir(hw.compat)
        """
    )


@pytest.mark.parametrize("module", [hw, hw.compat])
def test_every_listed_name_loads_and_no_other(module):
    assert all(hasattr(module, name) for name in dir(module))
    assert not hasattr(module, "missing")


def test_every_public_name_is_documented_and_in_the_reference():
    reference = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs" / "api").iterdir())
    packages = hw.amp, hw.nn, hw.optim, hw.precision, hw.special, hw.testing
    for module in (hw, *packages, hw.compat.apex, hw.compat.fbgemm, hw.compat.torchrec):
        for name in module.__all__:
            entry = f"halfwise.{name}" if module is hw else module.__name__
            assert f"::: {entry}\n" in reference
            assert getattr(module, name).__doc__, name
