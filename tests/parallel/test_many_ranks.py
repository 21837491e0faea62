"""What must hold for any count of ranks, tried without starting them."""

from collections import deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.backends.gpus import GPUS
from manyheads.config.loading import load_config
from manyheads.errors import UserError
from manyheads.model.description import describe
from manyheads.parallel.timetable import Pass, Schedule, timetable
from manyheads.planner.workload import Workload
from manyheads.ranks.layout import decoding_bytes, decoding_layout

pytestmark = pytest.mark.quick


@given(st.integers(2, 5), st.integers(1, 4), st.booleans(), st.integers(1, 12))
def test_a_schedule_makes_every_pass_even_if_each_send_waits_for_its_receiver(ranks, virtual_stages, defers, batches):
    schedule = Schedule(ranks, virtual_stages, defers)
    queues = [deque(timetable(schedule, rank, batches)) for rank in range(ranks)]
    waiting = set()
    made = []
    has_input = {Pass(False, batch, 0) for batch in range(batches)}
    while any(queues):
        left = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            action, this = queue[0] if queue else (None, None)
            if action == "run":
                assert this in has_input and this.stage % ranks == rank
                made.append(queue.popleft()[1])
                if this.stage == ranks * virtual_stages - 1 and not this.is_backward:
                    has_input.add(this._replace(is_backward=True))
                held = sum(-1 if each.is_backward else 1 for each in made if each.stage % ranks == rank)
                assert held <= schedule.warm_up_passes(rank) + 1
                if this.is_backward and schedule.defers(this.stage):
                    waiting.add(this)
                assert sum(each.stage % ranks == rank for each in waiting) <= rank + 1
            elif action == "weights":
                waiting.remove(queue.popleft()[1])
            elif action == "send" and (receiver := queues[this.stage % ranks])[0] == ("receive", this):
                assert this._replace(stage=this.stage + (1 if this.is_backward else -1)) in made
                queue.popleft()
                has_input.add(receiver.popleft()[1])
        assert sum(map(len, queues)) < left, "every rank waits for another"
    assert len(set(made)) == len(made) == 2 * ranks * virtual_stages * batches
    assert not waiting


def idle_time(schedule, batches):
    """Each kind of work takes 1 on a rank's whole share of the model, and a whole backward pass is two kinds."""
    queues = [deque(timetable(schedule, rank, batches)) for rank in range(schedule.ranks)]
    clocks = [0.0] * schedule.ranks
    ready = {Pass(False, batch, 0): 0.0 for batch in range(batches)}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue and (queue[0][0] in ("send", "receive") or queue[0][1] in ready):
                action, this = queue.popleft()
                if action in ("run", "weights"):
                    kinds = 2 if this.is_backward and not schedule.defers(this.stage) else 1
                    clocks[rank] = max(clocks[rank], ready[this]) + kinds / schedule.virtual_stages
                if action == "run":
                    ready[this.following(schedule.ranks * schedule.virtual_stages)] = clocks[rank]
    return max(clocks) - 3 * batches


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_the_schedules_leave_the_published_bubbles(ranks):
    """Those of table 2 in Qi et al. (2024), and of Narayanan et al. (2021)."""
    assert idle_time(Schedule(ranks), 2 * ranks) == 3 * (ranks - 1)
    assert idle_time(Schedule(ranks, 2), 2 * ranks) == 3 * (ranks - 1) / 2
    assert idle_time(Schedule(ranks, zero_bubble=True), 2 * ranks) == ranks - 1
    assert idle_time(Schedule(ranks, 2, zero_bubble=True), 2 * ranks) == (ranks - 1) / 2


@pytest.mark.parametrize(
    ("name", "ranks", "virtual_stages"), [("base", 2, 3), ("big", 2, 2), ("11b", 4, 3), ("moe-1t", 8, 2)]
)
def test_interleaved_stages_give_each_rank_as_much_work(name, ranks, virtual_stages):
    model = describe(load_config(name).resolved_model(), 8000)
    costs = model.flops(1, 1)
    stages = model.stages(ranks, virtual_stages)
    loads = [sum(costs[layer] for stage in stages[rank::ranks] for layer in stage) for rank in range(ranks)]
    assert all(stages) and max(loads) < 1.07 * np.mean(loads)


def test_decoding_divides_a_layer_of_experts_that_training_divided_between_data_ranks():
    config = load_config("moe-1t", ["parallel.expert=64"])
    layout = decoding_layout(config, 64)
    assert layout.tensor > 1 and decoding_bytes(config, layout) < 36 << 30  # one whole layer is 60 GiB
    assert decoding_layout(load_config("11b", ["parallel.tensor=2"]), 16) == (2, 2, 4, 1)


def test_fp8_is_refused_for_a_gpu_that_lacks_it():
    with pytest.raises(UserError, match="has no fp8"):
        Workload.of(load_config("base", ["train.fp8=true"]), GPUS["a100"])
