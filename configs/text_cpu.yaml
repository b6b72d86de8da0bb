# Masked LM + BYOL on two CPU cores: about a quarter of an hour on sentences. Add --train_file.
model_name_or_path: distilbert-base-uncased
max_seq_length: 64
per_device_train_batch_size: 32
max_steps: 300
learning_rate: 5e-5
eval_steps: 100
save_steps: 100
max_eval_samples: 256
