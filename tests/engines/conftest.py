import pytest

from tests.support import vllm_process


@pytest.fixture(scope="package")
def apart():
    with vllm_process.started(vllm_process.with_torchvision) as call:
        yield call
