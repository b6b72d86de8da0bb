"""Parts for any job on texts: the corpus, the encoder, views and the exported model."""
