# The settings published for masked LM + BYOL (arXiv 2104.04907). Not reproduced here.
# Add --train_file. The global batch is 192 on one GPU; divide the accumulation among several.
model_name_or_path: roberta-base
max_seq_length: 128
per_device_train_batch_size: 32
gradient_accumulation_steps: 6
learning_rate: 2e-5
weight_decay: 0.1
num_train_epochs: 3
num_neighbors: 0
head_hidden_size: 512
projection_size: 128
ema_decay: 0.996
ema_schedule: constant
byol_weight: 1
contrastive_weight: 0
noise_probability: 0
