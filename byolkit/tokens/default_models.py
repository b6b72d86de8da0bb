"""The models that byolkit takes where the user names none."""

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
