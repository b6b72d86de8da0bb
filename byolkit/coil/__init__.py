"""Parts for training COIL (Gao, Dai and Callan 2021, arXiv 2104.07186)."""

from byolkit.coil.batches import GroupSampler, TrainingBatch, contrastive_targets
from byolkit.coil.judged import Judged
from byolkit.coil.reranking import Reranker
from byolkit.coil.starting import Start
from byolkit.coil.training_data import load_training_data
