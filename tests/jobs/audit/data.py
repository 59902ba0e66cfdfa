"""Samplers and DataLoaders, under DDP and under tensor parallelism."""

import torch
from data_parallel import Ddp, OneProcess
from local_tensors import LocalTp, ShardedByHand
from net import VOCABULARY
from tensor_parallel import FsdpOverTp, Tp
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from job import LENGTH, finds, passes

SAMPLES, READS = 101, "self.batches = "


def rows(seed=0, samples=SAMPLES):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (samples, LENGTH + 1), generator=generator)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Loading:
    dtypes = ("float32",)
    facts = ("an epoch reads 101 of the 101 samples",)
    workers = 0

    def dataset(self):
        return rows()

    def sampler(self, data):
        return DistributedSampler(data, self.dp_size, self.dp_rank)

    def loader(self):
        data = self.dataset()
        return DataLoader(data, 4, sampler=self.sampler(data), num_workers=self.workers)

    def batch(self, step, micro_batch):
        if step == micro_batch == 0:
            self.batches = (it for it in self.loader())
        tokens = next(self.batches).to(self.device)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


class Sampled(Loading, Ddp):
    pass


class SampledByWorkers(Sampled):
    workers = 2


class SampledUnderTp(Loading, Tp):
    pass


class SampledUnderFsdpOverTp(Loading, FsdpOverTp):
    pass


class SampledByGlobalRank(SampledUnderTp):
    expected, facts = finds("data-peers-differ", "different batches"), ()

    def sampler(self, data):
        return DistributedSampler(data)


class SampledByGlobalRankWithoutTwin(SampledByGlobalRank):
    flags = ("--no-twin",)


class SampledByGlobalRankByHand(Loading, ShardedByHand):
    expected, facts, flags = SampledByGlobalRank.expected, (), ("--no-twin",)
    sampler = SampledByGlobalRank.sampler


class SampledUnderLocalTp(Loading, LocalTp):
    pass


class LastBatchDropped(Sampled):
    facts = ("reads 96 of the 101",)

    def loader(self):
        sampler = DistributedSampler(rows(), drop_last=True)
        return DataLoader(rows(), 4, sampler=sampler, drop_last=True)


class NotSharded(Sampled):
    expected, facts = finds("data-same-samples", "ranks 0 and 1", line=READS), ()

    def sampler(self, data):
        return None


class NotShardedAndRandom(NotSharded):
    net = (("dropout", 0.1),)

    def train(self, first=0):
        torch.manual_seed(self.rank)
        super().train()


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = rows()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.where(torch.rand(LENGTH + 1) < 0.3, 0, self.rows[index])


class NotShardedAndAugmented(NotShardedAndRandom):
    def dataset(self):
        return Noisy()


class CutByTheScript(Sampled):
    def sampler(self, data):
        return None

    def batch(self, step, micro_batch):
        return [it.chunk(self.dp_size)[self.dp_rank] for it in super().batch(step, micro_batch)]


class SeededByRank(Sampled):
    expected, facts = finds("data-repeated", "the same seed", line=READS), ()

    def sampler(self, data):
        return DistributedSampler(data, seed=self.rank)


class SeededByRankAndLarge(SeededByRank):
    expected = finds("data-repeated", "about 7", "100,000 samples")

    def dataset(self):
        return rows(samples=100_000)


class SampledAndLarge(Sampled):
    facts, dataset = ("about 100,000 of the 100,000",), SeededByRankAndLarge.dataset


class ShuffledOnEachRank(Sampled):
    expected, facts = finds("data-repeated", "the whole dataset"), ()

    def sampler(self, data):
        return RandomSampler(data, generator=seeded(self.rank))


class OwnData(ShuffledOnEachRank):
    expected, facts = passes(), Sampled.facts

    def dataset(self):
        return rows(self.rank)


class OwnDataInOneOrder(OwnData):
    def sampler(self, data):
        return None


class OwnDataShardedAgain(Sampled):
    expected, facts = finds("data-missed", "51 of the 101"), ()

    def dataset(self):
        return rows(self.rank, SAMPLES + self.rank)


class EveryOtherBatch(Sampler):
    def __init__(self, sampler, rank, world_size):
        self.batch_sampler, self.rank, self.world_size = (
            BatchSampler(sampler, 4, False),
            rank,
            world_size,
        )

    def __iter__(self):
        return iter(list(self.batch_sampler)[self.rank :: self.world_size])


class ShardedByBatches(Sampled):
    def sampler(self, data):
        return RandomSampler(data, generator=seeded(0))

    def loader(self):
        sampler = EveryOtherBatch(self.sampler(rows()), self.rank, self.dp_size)
        return DataLoader(rows(), batch_sampler=sampler)


class ShardedTwice(ShardedByBatches):
    expected = finds("data-sharded-twice", "EveryOtherBatch and DistributedSampler", line=READS)
    facts, sampler = (), Sampled.sampler


class WithReplacement(Sampled):
    facts = ("on purpose",)

    def sampler(self, data):
        return RandomSampler(data, replacement=True, generator=seeded(self.rank))


class Weighted(WithReplacement):
    def sampler(self, data):
        return WeightedRandomSampler(range(1, SAMPLES + 1), 40, False, seeded(self.rank))


class TrainingSplit(Sampled):
    facts = ("reads 50 of the 101",)

    def sampler(self, data):
        return SubsetRandomSampler(range(self.rank, 50, self.dp_size))


class CountingSampler(Sampler):
    """It changes the job when it is iterated, so a copy must not be."""

    def __init__(self, job):
        self.job = job

    def __iter__(self):
        self.job.epochs += 1
        return iter(range(self.job.rank, SAMPLES, 2))


class SamplerWithEffects(Sampled):
    facts, epochs = ("a copy must not touch",), 0

    def sampler(self, data):
        return CountingSampler(self)

    def train(self, first=0):
        super().train()
        assert self.epochs == 1


class EvaluatedOnEveryRank(Sampled):
    """All ranks evaluate on the same samples, from a loader that stays open."""

    def step(self, step):
        if step == 0:
            self.held_out = iter(
                DataLoader(rows(7, 40), 4, shuffle=True, generator=seeded(self.rank))
            )
        with torch.no_grad():
            self.model(next(self.held_out).to(self.device))
        super().step(step)


class Stream(IterableDataset):
    def __init__(self, rank, splits_by_worker):
        self.rows, self.splits_by_worker = rows(rank), splits_by_worker

    def __iter__(self):
        worker = get_worker_info()
        yield from (
            self.rows[worker.id :: worker.num_workers] if self.splits_by_worker else self.rows
        )


class Streamed(Sampled):
    facts, splits_by_worker = ("has no sampler",), True

    def loader(self):
        return DataLoader(Stream(self.rank, self.splits_by_worker), 4, num_workers=2)


class StreamRepeatedByWorkers(Streamed):
    expected = finds("data-repeated-by-workers", "2 workers", "get_worker_info", line=READS)
    facts, splits_by_worker = (), False


class ShuffledInOneProcess(Loading, OneProcess):
    def loader(self):
        return DataLoader(rows(), 4, shuffle=True)
