# Fine-tuning in TensorFlow on two CPU cores. Add --train_file, and --task unless it is texts.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
learning_rate: 1e-4 # a small model takes twice the usual rate
per_device_train_batch_size: 16
num_train_epochs: 3
warmup_ratio: 0.1
logging_steps: 25
