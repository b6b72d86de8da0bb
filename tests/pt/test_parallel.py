import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from byolkit.core.pt.parallel import in_parallel


@pytest.mark.parametrize(("items", "threads_each"), [(4, 1), (2, 2), (1, 4)])
def test_workers_share_the_threads_and_keep_the_callers_modes(four_threads, items, threads_each):
    layer = torch.nn.Linear(2, 2)
    all_running = threading.Barrier(items, timeout=20)

    def work(item):
        all_running.wait()
        output = layer(torch.ones(2))
        return item, torch.get_num_threads(), output.dtype, output.requires_grad

    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        rough = in_parallel(work, range(items))
    assert rough == [(item, threads_each, torch.bfloat16, False) for item in range(items)]
    exact = in_parallel(work, range(items))
    assert exact == [(item, threads_each, torch.float32, True) for item in range(items)]


def test_an_error_reaches_the_caller_and_later_threads_get_all_cores_again(four_threads):
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda item: 1 / item, [2, 1, 0, 1])
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 4
