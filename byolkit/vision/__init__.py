"""Parts for any job on images: finding files, decoding them, and loading backbones."""
