# Adapts a sentence encoder to your own texts. Add --train_file, and --labels_file to measure the gain.
# The recipe follows from the model and the corpus, and the run's summary shows it.
default_model: sentence-transformers/all-MiniLM-L6-v2 # or a multilingual one, if the texts need it
default_teacher: intfloat/e5-small-v2 # for English texts; --teacher none does without
per_device_train_batch_size: 64
max_eval_samples: 128
save_total_limit: 1
