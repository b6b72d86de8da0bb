"""How each task reads its examples, cuts them into windows, predicts and scores."""
