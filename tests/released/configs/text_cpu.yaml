# A masked LM and a sentence encoder on two CPU cores, in about a quarter of an hour on sentences.
# Add --train_file.
model_name_or_path: distilbert-base-uncased
max_seq_length: 64
per_device_train_batch_size: 32
max_steps: 330
learning_rate: 5e-5

# In so short a run BYOL adds nothing to the contrastive term, and its target costs time.
byol_weight: 0
contrastive_weight: 10 # too high for roberta-base
noise_probability: 0.3

eval_steps: 110
save_steps: 110
max_eval_samples: 256
