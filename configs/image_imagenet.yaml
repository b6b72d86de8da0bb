# BYOL's 300-epoch recipe (arXiv 2006.07733), for 32 GPUs: a global batch of 4,096. Not reproduced
# here. Add --train_dir and --eval_dir. On 8 GPUs, add --gradient_accumulation_steps 4.
arch: resnet50
image_size: 224
image_fit: crop # as the paper scores
head_hidden_size: 4096
projection_size: 256

optimizer: lars
learning_rate: 0.3
weight_decay: 1e-6
per_device_train_batch_size: 128
num_train_epochs: 300
warmup_ratio: 0.0333 # ten epochs
ema_decay: 0.99

dataloader_num_workers: 8
max_eval_samples: 10000
max_probe_samples: 50000
eval_steps: 3130
logging_steps: 50
