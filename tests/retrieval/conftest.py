import shutil

import pytest
from support.encoders import save_sentence_encoder

from byolkit.retrieval.model import Retriever


@pytest.fixture(scope="session")
def _saved_encoder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    prompts = {"query": "w100 ", "document": "w101 w102 "}
    return folder, save_sentence_encoder(folder, tiny_model("bert"), prompts=prompts)


@pytest.fixture
def encoder(_saved_encoder):
    """A sentence encoder with room for 20 words, which is also in the folder `encoder`."""
    shutil.copytree(_saved_encoder[0], "encoder")
    return _saved_encoder[1]


@pytest.fixture
def encoded_texts(monkeypatch):
    """How many passages go through the model."""
    counts = []
    encode_ids = Retriever.encode_ids

    def counting(retriever, queries=(), passages=(), bm25=None):
        counts.append(0 if queries else len(passages))
        return encode_ids(retriever, queries, passages, bm25)

    monkeypatch.setattr(Retriever, "encode_ids", counting)
    return counts
