"""The parts of explore.py.

They import scikit-learn inside functions. It takes 80 MB, and is needed only once the encoder has
been freed.
"""
