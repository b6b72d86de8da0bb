"""Parts for any job on images: files, decoding and backbones."""
