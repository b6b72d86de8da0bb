"""The models that byolkit takes where the user names none."""

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FINE_TUNING_ENCODER = "distilbert-base-uncased"  # of train_tf.py
