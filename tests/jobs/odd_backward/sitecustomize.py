"""Makes `backward` on the CPU behave as it may beside a GPU, in the manner that BACKWARD names."""

import _thread
import ctypes
import os
import threading
import time

GPUS_AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

import torch  # noqa: E402

PR_SET_NAME = 15
# Longer than ranks may be idle, and shorter than a line may take.
BUSY_SECONDS = 4


def compute(seconds, name=None, done=None):
    if name:
        ctypes.CDLL(None).prctl(PR_SET_NAME, name)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    if done:
        done.set()


def backward(*arguments, plain=torch.autograd.backward, **keywords):
    manner, done = os.environ["BACKWARD"], threading.Event()
    if manner == "main-thread":
        compute(BUSY_SECONDS, None, done)
    elif manner == "python-thread":
        threading.Thread(target=compute, args=[BUSY_SECONDS, None, done]).start()
    elif manner == "autograd-thread":
        _thread.start_new_thread(compute, (BUSY_SECONDS, b"pt_autograd_0", done))
    elif manner == "hang-beside-poller":
        _thread.start_new_thread(compute, (1e9, b"NCCL Progress 0"))
    else:
        assert GPUS_AT_IMPORT == os.environ["CUDA_VISIBLE_DEVICES"] == ""
        done.set()
    done.wait()
    return plain(*arguments, **keywords)


torch.autograd.backward = backward
