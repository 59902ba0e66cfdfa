"""A job whose ranks stop stepping after step 3, for a chosen reason. Start it with torchrun."""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

REASONS = {}
SLOW_SECONDS = 6


def reason(function):
    REASONS[function.__name__] = function
    return function


@reason
def logs_on_rank_zero():
    if rank == 0:
        dist.all_reduce(torch.ones(1))


@reason
def sums_a_dtensor_on_rank_zero():
    if rank == 0:
        net[0].weight.sum().full_tensor().item()


@reason
def waits_on_rank_zero():
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()


@reason
def other_order():
    for group in groups if rank == 0 else reversed(groups):
        dist.all_reduce(torch.ones(1), group=group)


@reason
def both_receive():
    dist.recv(torch.ones(1), rank ^ 1)


@reason
def fewer_batches():
    return rank == 1


@reason
def dies():
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@reason
def raises():
    if rank == 1:
        raise ValueError("a bad batch")


@reason
def slow():
    end = time.monotonic() + SLOW_SECONDS
    while rank == 1 and time.monotonic() < end:
        pass


@reason
def loads_slowly():
    if rank == 1:
        next(iter(DataLoader([0], collate_fn=lambda _: time.sleep(SLOW_SECONDS))))


@reason
def saves_on_rank_zero():
    if rank == 0:
        time.sleep(SLOW_SECONDS)
    dist.barrier()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("reason", choices=REASONS)
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--before-step", action="store_true", help="between the backward and the step")
parser.add_argument("--no-barrier", action="store_true", help="at the end")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

rank = int(os.environ["RANK"])
if arguments.device == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
    # NCCL lets ranks share a GPU only if it takes them for different machines.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
if arguments.device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl" if arguments.device == "cuda" else "gloo")
torch.set_default_device(arguments.device)
groups = [dist.new_group(), dist.new_group()]
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
if arguments.ddp:
    net = DistributedDataParallel(net)
else:
    for part in (*net, net):
        fully_shard(part)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(20):
    loss = net(torch.randn(2, 4) + rank).mean()
    loss.backward()
    if step == 2 and arguments.before_step:
        REASONS[arguments.reason]()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    if step == 2 and not arguments.before_step and REASONS[arguments.reason]():
        break
if not arguments.no_barrier:
    dist.barrier()
dist.destroy_process_group()
