"""Parts for COIL (Gao, Dai and Callan 2021, arXiv 2104.07186): training, indexing and search."""

from byolkit.retrieval.anserini import export_anserini
from byolkit.retrieval.building import build_index
from byolkit.retrieval.export import export_retriever
from byolkit.retrieval.index import Hit, Index
from byolkit.retrieval.loading import load_retriever
from byolkit.retrieval.model import Encoded, Retriever
from byolkit.retrieval.qdrant import export_qdrant
from byolkit.retrieval.scoring import bm25_scores, equal_tokens, join
from byolkit.retrieval.texts import is_the_query, read_queries

__all__ = [
    "Encoded",
    "Hit",
    "Index",
    "Retriever",
    "bm25_scores",
    "build_index",
    "equal_tokens",
    "export_anserini",
    "export_qdrant",
    "export_retriever",
    "is_the_query",
    "join",
    "load_retriever",
    "read_queries",
]
