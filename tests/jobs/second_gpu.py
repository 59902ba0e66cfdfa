"""A loop without an optimizer that leaks on GPU 1. Without GPUs, their accounts are made up."""

import threading
import time

import torch

allocated = [0, 0]
# As in CUDA, each thread has a current device, which starts as 0.
thread = threading.local()
thread.device = 1


def memory_allocated(device=None):
    return allocated[getattr(thread, "device", 0) if device is None else device]


torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: len(allocated)
torch.cuda.memory_allocated = memory_allocated

for _ in range(200):
    allocated[1] += 1 << 20
    time.sleep(0.06)
