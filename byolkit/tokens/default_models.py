"""The models that byolkit takes where the user names none."""

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
E5_ENCODER = "intfloat/e5-small-v2"  # the second teacher, and the base model for fine-tuning
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TF_ENCODER = "distilbert-base-uncased"  # the base model of train_tf.py
