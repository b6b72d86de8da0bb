# A common STL-10 recipe for one GPU, on its labelled and unlabelled images. Not reproduced here.
dataset_name: stl10
arch: resnet18
image_size: 96
head_hidden_size: 512
projection_size: 128

optimizer: sgd
learning_rate: 0.12 # 0.03 once it is scaled by 64 / 256
weight_decay: 4e-4
per_device_train_batch_size: 64
num_train_epochs: 40
ema_decay: 0.996

logging_steps: 100
