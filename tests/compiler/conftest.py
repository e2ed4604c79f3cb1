import logging

import pytest


class Graphs(logging.Handler):
    """What the back end has logged: each graph's number of native runs, and the reason for each call left."""

    def __init__(self):
        super().__init__()
        self.runs, self.steps, self.left = [], [], {}

    def emit(self, record):
        if record.msg.startswith("compiled"):
            self.steps.append(record.args[0])
            self.runs.append(record.args[1])
        else:
            self.left[record.args[1] if record.args[1:] else "a whole graph"] = record.args[-1]


@pytest.fixture(autouse=True)
def graphs(fresh_compiler, own_kernels, caplog):
    handler, logger = Graphs(), logging.getLogger("halfwise.compile")
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield handler
    logger.removeHandler(handler)
