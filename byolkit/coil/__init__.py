"""Parts for training COIL (Gao, Dai and Callan 2021, arXiv 2104.07186)."""

from byolkit.coil.batches import GroupSampler as GroupSampler
from byolkit.coil.batches import TrainingBatch as TrainingBatch
from byolkit.coil.batches import contrastive_targets as contrastive_targets
from byolkit.coil.judged import sample_texts as sample_texts
from byolkit.coil.reranking import Reranker as Reranker
from byolkit.coil.starting import Start as Start
from byolkit.coil.training_data import load_training_data as load_training_data
