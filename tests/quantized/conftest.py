import pytest
import torch


@pytest.fixture(params=[torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=["int8", "e4m3", "e5m2"])
def stored(request):
    return request.param


@pytest.fixture(params=[torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
def float8(request):
    return request.param
