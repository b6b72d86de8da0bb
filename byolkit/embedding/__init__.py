"""From a stored encoder, of texts or of images, to vectors and labels."""
