"""An endless loop in sharding propagation is told from one that is only slow."""

import threading
import time
import types

import pytest

from _shardcheck.target.endless import endless_loop

done, flags = threading.Event(), {}


def backtracks():
    index = 0
    while not done.is_set():
        index += 1
        abs(index)
        index -= 1


def spins_without_calls():
    while not flags["is_done"]:
        pass


def counts():
    count = 0
    while not done.is_set():
        count += 1


def advances_an_object():
    state = types.SimpleNamespace(count=0)
    while not done.is_set():
        state.count += 1


def iterates_over_equal_items():
    for _ in iter(done.is_set, True):
        abs(0)


def waits_in_one_call():
    done.wait()


def propagate_op_sharding_non_cached(work):
    work()


def verdicts(*call):
    done.clear()
    flags["is_done"] = False
    thread = threading.Thread(target=call[0], args=call[1:])
    thread.start()
    try:
        time.sleep(0.01)
        # The verifier asks again and again, so one answer may miss a loop, but none may be wrong.
        return [found for _ in range(5) if (found := endless_loop(thread.ident))]
    finally:
        done.set()
        flags["is_done"] = True
        thread.join()


@pytest.mark.parametrize("work", [backtracks, spins_without_calls])
def test_a_state_that_recurs_is_an_endless_loop(work):
    found = verdicts(propagate_op_sharding_non_cached, work)[0]
    assert found["function"] == work.__name__
    assert found["place"].endswith(f"test_endless.py:{work.__code__.co_firstlineno}")


@pytest.mark.parametrize(
    "work", [counts, advances_an_object, iterates_over_equal_items, waits_in_one_call]
)
def test_slow_work_is_none(work):
    assert verdicts(propagate_op_sharding_non_cached, work) == []


def test_outside_propagation_a_loop_may_be_waiting_for_something():
    assert verdicts(backtracks) == []
