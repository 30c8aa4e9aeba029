import pytest

from teachers import save_teacher


@pytest.fixture
def source(tmp_path):
    return save_teacher(tmp_path / "llama")
