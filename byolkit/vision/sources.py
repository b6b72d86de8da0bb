from byolkit.vision.files import image_files as image_files  # TRANSITIONAL
