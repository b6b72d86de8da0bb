"""Parts of train_coil.py. COIL is by Gao, Dai and Callan 2021 (arXiv 2104.07186)."""
