"""How ranks agree through the job's store, and what they know of their collectives."""

import collections
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from _shardcheck import collectives, recorder
from _shardcheck.job import ending, folder, guard, ranks
from _shardcheck.job.audit import Unsupported, peers


@pytest.fixture
def store(monkeypatch):
    """This process is rank 0 of 3. A test plays the others by writing to the store."""
    store = dist.HashStore()
    monkeypatch.delenv("TORCHELASTIC_RESTART_COUNT", raising=False)
    for module in ranks, peers:
        monkeypatch.setattr(module, "world_size", lambda: 3)
    monkeypatch.setattr(ranks, "store", lambda: store)
    for name, value in {"SIGN_IN_SECONDS": 0, "signed_store": None, "run": None}.items():
        monkeypatch.setattr(ranks, name, value)
    monkeypatch.setattr(peers, "rounds", collections.Counter())
    return store


def others_set(store, name, values=("", "")):
    for rank, value in enumerate(values, 1):
        store.set(f"shardcheck/0/{name}/{rank}", value)


def test_all_ranks_take_the_first_commands_id(store):
    store.set("shardcheck/0/run", "other-command")
    others_set(store, "probe")
    ranks.require_all()
    assert ranks.run == "other-command" and not guard.is_detached


def test_a_rank_without_the_probe_is_named(store):
    others_set(store, "probe", [""])
    ranks.require_all()
    assert json.loads(Path(folder.process_path("problem")).read_text()).endswith("from rank 2")
    assert store.check(["shardcheck/0/left"])


@pytest.mark.parametrize("key", ["complete", "left"])
def test_another_ranks_decision_to_detach_holds_here_too(store, key):
    others_set(store, "probe")
    store.set(f"shardcheck/0/{key}", "it is missing from rank 0")
    ranks.require_all()
    assert guard.is_detached


def test_a_restart_uses_fresh_keys(store, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    assert ranks.keys("held") == [f"shardcheck/2/held/{rank}" for rank in range(3)]


def test_an_exchange_gives_messages_in_rank_order_until_it_is_called_off(store):
    others_set(store, "probe")
    others_set(store, "audit/0", ["[1]", '"two"'])
    assert peers.exchange({"a": 0}) == [{"a": 0}, [1], "two"]
    peers.give_up()
    with pytest.raises(Unsupported, match="gave up on another rank"):
        peers.exchange(0)
    folder.mark(folder.RELEASE)
    with pytest.raises(peers.Released):
        peers.exchange(0)


def test_a_paused_rank_stops_waiting_when_the_command_has_ended():
    folder.mark(folder.ENDING)
    folder.mark(folder.ENDED)
    assert ending.wait_for(folder.ENDING, 600) and not ending.wait_for(folder.SAVED, 600)


def test_a_process_without_a_group_is_the_only_rank():
    assert (ranks.rank(), ranks.world_size()) == (0, 1)
    assert collectives.begun() == {} and recorder.history() == []


def test_collectives_are_counted_by_group(gloo):
    name = dist.group.WORLD.group_name
    before = collectives.begun()[name]
    dist.all_reduce(torch.ones(1))
    dist.broadcast(torch.ones(1), 0)
    assert collectives.begun() == {name: before + 2} and collectives.backends() == {"gloo"}


def entry(name, number, record_id=0, is_p2p=False, state="scheduled", retired=False):
    return {
        "profiling_name": name,
        "p2p_seq_id" if is_p2p else "collective_seq_id": number,
        "process_group": ("0", "default"),
        "is_p2p": is_p2p,
        "state": state,
        "retired": retired,
        "record_id": record_id,
        "time_created_ns": record_id,
        "input_sizes": [[4]],
    }


def test_the_recorder_merges_a_batch_and_knows_what_is_pending():
    ring = [
        entry("nccl:all_reduce", 1, record_id=7, state="completed"),
        entry("nccl:send 0->1", 1, 8, is_p2p=True),
        entry("nccl:recv 0<-1", 1, 9, is_p2p=True),
        entry("nccl:coalesced", 1, 10, is_p2p=True, retired=True),
        entry("nccl:broadcast", 2, 11),
    ]
    keys = "op", "transfers", "is_pending", "may_follow_unfinished"
    assert [tuple(map(each.get, keys)) for each in recorder.operations(ring)] == [
        ("all_reduce", [], False, True),
        ("batch_isend_irecv", ["recv", "send"], False, False),
        ("broadcast", [], True, False),
    ]


def test_the_recorders_memory_is_estimated_while_it_fills(monkeypatch):
    ring = [{"profiling_name": "gloo:barrier", "frames": [None] * 3}] * 5
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "20")
    monkeypatch.setattr(recorder, "ring_names", lambda: {"gloo"})
    monkeypatch.setattr(recorder, "entries", lambda *_, **__: ring)
    memory = recorder.RingMemory()
    memory.update()
    assert (memory.size(), memory.share_filled) == (8 * 512 + 5 * (200 + 4 * 16), 0.25)
    memory.update()
    assert memory.share_filled == 1


@pytest.mark.parametrize(("chosen", "expected"), [("", "128"), ("50", "")])
def test_the_recorder_is_turned_on_unless_the_user_chose_a_size(monkeypatch, chosen, expected):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "")
    monkeypatch.setenv("TORCH_NCCL_TRACE_BUFFER_SIZE", chosen)
    recorder.turn_on()
    assert recorder.os.environ["TORCH_FR_BUFFER_SIZE"] == expected
