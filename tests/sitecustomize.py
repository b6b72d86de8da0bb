"""For every process that a test starts: collecting less often cuts a seventh off its imports."""

import gc

gc.set_threshold(100_000, 20, 100)
