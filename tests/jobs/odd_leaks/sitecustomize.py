"""Plants a leak in `torch.neg`. LEAK names what is kept, its size, and its period in calls."""

import ctypes
import itertools
import os

import torch

KIND, SIZE, PERIOD = os.environ["LEAK"].split()
kept, calls, neg = [], itertools.count(1), torch.neg
text = bytearray()


class Link:
    __slots__ = ("before",)
    last = None


def link(_):
    new = Link()
    new.before, Link.last = Link.last, new


LEAKS = {
    "item": lambda _: kept.append(None),
    "link": link,
    "text": lambda size: text.extend(bytes(size)),
    "malloc": ctypes.CDLL(None).malloc,
    "nothing": lambda _: None,
}


def leaking(*arguments):
    if next(calls) % int(PERIOD) == 0:
        LEAKS[KIND](int(SIZE))
    return neg(*arguments)


torch.neg = leaking
