# After solo-learn's CIFAR-10 recipe for one GPU, whose LARS also clips its rate. Not reproduced here.
dataset_name: cifar10
arch: resnet18
small_stem: true
image_size: 32
image_mean: [0.4914, 0.4822, 0.4465]
image_std: [0.2470, 0.2435, 0.2616]
blur_probability: [0, 0]

optimizer: lars
learning_rate: 1.0
lars_trust: 0.02
weight_decay: 1e-5
per_device_train_batch_size: 256
num_train_epochs: 1000
warmup_ratio: 0.01
ema_decay: 0.99

max_probe_samples: 50000
logging_steps: 100
eval_steps: 5000
save_steps: 5000
