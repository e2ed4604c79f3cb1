import logging
import re

import pytest


class Graphs(logging.Handler):
    """What the back end has logged: each graph's number of native runs, and the reason for each call left."""

    def __init__(self):
        super().__init__()
        self.runs, self.steps, self.left = [], [], {}

    def emit(self, record):
        if hasattr(record, "left"):
            self.left[record.left[0]] = record.left[1]
        else:
            steps, runs, _ = map(int, re.findall(r"\d+", record.getMessage()))
            self.steps.append(steps)
            self.runs.append(runs)


@pytest.fixture(autouse=True)
def graphs(fresh_compiler, own_kernels, caplog):
    handler, logger = Graphs(), logging.getLogger("halfwise.compile")
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield handler
    logger.removeHandler(handler)
