# A sentence encoder adapted to your own texts. Add --train_file, and --labels_file for the proof.
# The recipe follows the model and the corpus, and the summary shows it.
default_model: sentence-transformers/all-MiniLM-L6-v2 # or a multilingual one, if the texts need it
per_device_train_batch_size: 64
max_eval_samples: 128
save_total_limit: 1
