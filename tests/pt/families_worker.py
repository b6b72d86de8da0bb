"""Runs as two real processes: DDP on encoders that have weights without a gradient."""

import time
from datetime import timedelta
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

from byolkit import Evaluator, SequentialDistributedSampler
from byolkit.core import pt

SIZES = {"vocab_size": 125, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "pad_token_id": 1, "max_position_embeddings": 300}

with pt.launch_job(several_processes=True) as accelerator:
    trained = []
    for kind in ("albert", "longformer", "esm", "mpnet", "distilbert"):
        settings = {"attention_window": 4} if kind == "longformer" else {}
        config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
        model = accelerator.prepare(transformers.AutoModel.from_config(config))
        for _ in range(2):  # DDP would complain at the second
            for ids in pt.accumulate(pt.MicroBatches([torch.tensor([[0, 9, 8, 2]])]), model):
                model(ids).last_hidden_state.sum().backward()
            model.zero_grad()
        trained.append(kind)

    # The default group now gives up after a second, as NCCL does after ten minutes.
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    numbers = torch.arange(4.0)
    loader = DataLoader(numbers, 2, sampler=SequentialDistributedSampler(numbers))
    slow = Evaluator(loader, compute_metrics=lambda outputs: time.sleep(2.5) or {"slept": 1})
    assert slow.evaluate(torch.nn.Identity(), lambda _, x: {"labels": x}) == {"eval_slept": 1}
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
    Path("trained").write_text(" ".join(trained))
