import pytest
from support.routing import save_topical_encoder


@pytest.fixture(scope="session")
def topical(tmp_path_factory):
    return save_topical_encoder(tmp_path_factory.mktemp("topical"))
