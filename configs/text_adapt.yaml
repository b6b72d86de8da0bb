# A sentence encoder adapted to your own texts. On two CPU cores, 10,000 short texts take about
# six minutes. Add --train_file, and --labels_file for the proof.
# The rate and the neighbours follow the model and the corpus, and the summary shows them.
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
per_device_train_batch_size: 64
num_train_epochs: 3
max_eval_samples: 128
save_total_limit: 1
