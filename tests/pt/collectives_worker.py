"""Runs as several real processes, and writes what each one saw."""

import copy
import json
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from byolkit import Evaluator, SequentialDistributedSampler
from byolkit.core.pt import sync_batch_norm
from byolkit.core.pt.collectives import leave_process_group
from byolkit.core.pt.launching import start_accelerator

accelerator = start_accelerator(1)
rank, world = accelerator.process_index, accelerator.num_processes
report = {"world": world}


def compute_metrics(outputs):
    seen = outputs["labels"].tolist()
    return {"count": len(seen), "in_order": seen == list(range(len(seen)))}


for count in (1, 7, 32, 97):
    numbers = torch.arange(float(count))
    loader = DataLoader(numbers, 8, sampler=SequentialDistributedSampler(numbers))
    evaluator = Evaluator(loader, compute_metrics=compute_metrics, accelerator=accelerator)
    report[count] = evaluator.evaluate(nn.Identity(), lambda _, x: {"loss": x, "labels": x})

torch.manual_seed(0)
alone = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Flatten(), nn.BatchNorm1d(12))
shared = copy.deepcopy(alone)
sync_batch_norm(shared, accelerator, 2)
inputs = torch.randn(2 * world, 2, 2, 2)
alone(inputs).sin().mean().backward()
replica = accelerator.prepare(shared)
replica(inputs.chunk(world)[rank]).sin().mean().backward()
pairs = [(a.grad, b.grad) for a, b in zip(alone.parameters(), shared.parameters(), strict=True)]
pairs += zip(alone.buffers(), shared.buffers(), strict=True)
report["batch_norm_error"] = max(float((a - b).abs().max()) for a, b in pairs)

Path(f"rank-{rank}.json").write_text(json.dumps(report))
leave_process_group()
