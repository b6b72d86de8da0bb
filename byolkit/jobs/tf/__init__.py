"""Parts of train_tf.py. Nothing here imports torch."""
