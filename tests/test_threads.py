"""PyTorch's thread count is set for a while, and always comes back."""

import threading

import torch

from actlab.engine.kernels import one_thread
from actlab.threads import allowed_threads, threads


def test_the_callers_thread_count_is_the_innermost():
    with threads(3):
        with threads(2):
            assert allowed_threads() == 2
        assert allowed_threads() == torch.get_num_threads() == 3
    assert allowed_threads() == 1


def test_threads_that_train_at_once_leave_the_thread_count_alone():
    second_has_entered = threading.Event()
    first_has_left = threading.Event()
    later_counts = []

    def outlast_the_first():
        with one_thread():
            second_has_entered.set()
            first_has_left.wait()

    second = threading.Thread(target=outlast_the_first)
    later = threading.Thread(target=lambda: later_counts.append(torch.get_num_threads()))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with one_thread():
            second.start()
            second_has_entered.wait()
        first_has_left.set()
        second.join()
        later.start()
        later.join()
        assert later_counts == [3]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
