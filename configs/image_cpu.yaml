# Image BYOL on two CPU cores, for images that make sense at 32 px. Add --train_dir.
arch: small_cnn
image_size: 32
head_hidden_size: 1024
projection_size: 128

# A short run wants Adam, many small steps, a quick target and predictor, and mild views.
optimizer: adamw
learning_rate: 1e-3
predictor_rate_factor: 10
weight_decay: 0.05
per_device_train_batch_size: 64
max_steps: 6000
warmup_ratio: 0.03
ema_decay: 0.7
crop_min_area: 0.3
blur_probability: [0, 0]
solarize_probability: [0, 0]

logging_steps: 100
eval_steps: 2000
save_steps: 1000
per_device_eval_batch_size: 256
