"""Properties of plans on up to 512 ranks."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from motley.schedule import actions
from motley.schedule.packs import Packing, pack
from motley.schedule.plan import StepScheduler
from motley.schedule.routes import route
from motley.schedule.sizes import Sizes
from motley.schedule.topology import Grid, Topology
from tests.schedule.deadlocks import Deadlock, simulate


def draw_sizes(rng, samples, encoders):
    tokens, items = [], []
    for sample in range(samples):
        position = int(rng.integers(1, 5))
        for _ in range(rng.choice([0, 0, 1, 1, 2, 5]) if encoders else 0):
            items.append((sample, rng.integers(encoders), position, rows := int(rng.choice([1, 2, 7, 16]))))
            position += rows + int(rng.integers(3))
        tokens.append(position + int(rng.integers(1, 40)))
    return Sizes(np.array(tokens), np.ones(samples, dtype=np.int64), *np.array(items, dtype=np.int64).reshape(-1, 4).T)


def scenario(seed, world):
    """Modules on random sets of ranks, which overlap as they happen to; the last encoder takes the ranks left over."""
    rng = np.random.default_rng(seed)

    def ranks(count):
        return tuple(sorted(rng.choice(world, count, replace=False).tolist()))

    tp, cp, pp = (int(rng.choice(sizes)) for sizes in ([1, 2, 8], [1, 2, 3], [1, 2, 3, 8]))
    if tp * cp * pp > world:
        tp, cp, pp = 1, 1, min(pp, world)
    turns = 1 if pp == 1 else int(rng.choice([1, 1, 2, 3]))
    dp = int(rng.integers(1, world // (tp * cp * pp) + 1))
    llm, encoders = Grid(ranks(dp * tp * cp * pp), dp, tp=tp, cp=cp, pp=pp, interleave=turns), {}
    for name in ("a", "b")[: rng.integers(3)]:
        split = int(rng.choice([size for size in (1, 2, 4) if size <= world]))
        replicas = int(rng.integers(1, world // split + 1))
        encoders[name] = Grid(ranks(replicas * split), replicas, tp=split)
    if left := set(range(world)).difference(llm.ranks, *(grid.ranks for grid in encoders.values())):
        encoders["c"] = Grid(tuple(sorted(left)), len(left))

    learners, prefetchers = (frozenset(name for name in [*encoders, "llm"] if rng.random() < 0.7) for _ in range(2))
    packing, wave = Packing(int(rng.choice([30, 100, 1000]))), int(rng.integers(1, 5))
    machines = tuple(rank // (1 + seed % 8) for rank in range(world))
    scheduler = StepScheduler(Topology(world, llm, encoders), packing, wave, learners, prefetchers, machines=machines)
    sizes = draw_sizes(rng, int(rng.choice([1, 5, min(12 * dp, 400)])), len(encoders))
    return scheduler, sizes, scheduler.plan(sizes)


def scenarios(test):
    test = example(seed=1, world=512)(example(seed=4, world=512)(test))
    worlds = st.integers(1, 16) | st.integers(17, 512)
    return settings(max_examples=40)(given(seed=st.integers(0, 2**32), world=worlds)(test))


def lists_of(scheduler, plan):
    return [actions.project(plan.events, scheduler.topology, rank) for rank in range(scheduler.topology.world)]


@scenarios
def test_no_rank_waits_for_ever_though_every_event_blocks(seed, world):
    scheduler, _, plan = scenario(seed, world)
    spans = simulate(lists_of(scheduler, plan), scheduler.topology)
    assert Counter(span.action for span in spans) == dict.fromkeys(plan.events, 1)

    place, stages = {span.action: at for at, span in enumerate(spans)}, scheduler.topology.llm.stages
    onward = {(a.stage, a.forward): a for a in place if isinstance(a, actions.Transfer)}
    back = {(a.stage, a.backward): a for a in place if isinstance(a, actions.Transfer)}
    for microbatch in range(len(plan.packs)):
        chain = [actions.Forward(0, microbatch)]
        for stage in range(1, stages):
            chain += [onward[stage - 1, microbatch], actions.Forward(stage, microbatch)]
        for stage in reversed(range(stages)) if plan.learners else ():
            chain += [*([back[stage, microbatch]] if stage < stages - 1 else []), actions.Backward(stage, microbatch)]
        wave = microbatch // scheduler.wave_size
        paths = [chain]
        for name in (name for name, waves in plan.placements.items() if wave in waves):
            before = [kind(name, wave) for kind in (actions.Encode, actions.Project, actions.Exchange)]
            after = [actions.Return(name, wave), actions.EncoderBackward(name, wave), actions.Finish(name, 1)]
            paths.append(before + chain + after * (name in plan.learners))
        for path in paths:
            assert [place[action] for action in path] == sorted(place[action] for action in path)


def test_the_simulator_finds_a_deadlock():
    topology = Topology(2, Grid((1,)), {"a": Grid((0,))})
    first, second = actions.Exchange("a", 0), actions.Exchange("a", 1)
    with pytest.raises(Deadlock):
        simulate([[first, second], [second, first]], topology)


@scenarios
def test_every_feature_row_arrives_once_at_its_position(seed, world):
    scheduler, sizes, plan = scenario(seed, world)
    topology, llm, arrived = scheduler.topology, scheduler.topology.llm, []
    for name, waves in plan.placements.items():
        members = topology.exchange_ranks(name)
        for placement in waves.values():
            routes, mail = [route(placement, topology, name, rank) for rank in members], defaultdict(list)
            for rank, own in zip(members, routes, strict=True):
                coord = topology.encoders[name].coord(rank)
                items = placement.item[placement.source == coord.replica] if coord else []
                features = [(item, row) for item in items for row in range(sizes.item_rows[item])]
                assert len(own.sent) == sum(own.send_counts)
                for target, index in zip(np.repeat(members, own.send_counts), own.sent, strict=True):
                    mail[target].append(features[index])
            counts = np.array([own.send_counts for own in routes])
            assert (np.array([own.receive_counts for own in routes]) == counts.T).all()
            for rank, own in zip(members, routes, strict=True):
                for row, microbatch, position in zip(mail[rank], own.microbatch, own.position, strict=True):
                    coord = llm.coord(rank)
                    length = plan.packs[microbatch][coord.replica].tokens // llm.slices
                    assert coord.pp == 0 and 0 <= position < length
                    arrived.append(
                        (*row, microbatch, coord.replica, (coord.cp * llm.tp + coord.tp) * length + position)
                    )

    expected = []
    for microbatch, replicas in enumerate(plan.packs):
        for replica, own in enumerate(replicas):
            for at, sample in enumerate(own.samples):
                start = sizes.tokens[list(own.samples[:at])].sum()
                for item in np.flatnonzero(sizes.item_sample == sample):
                    first = start + sizes.item_position[item]
                    expected += [(item, row, microbatch, replica, first + row) for row in range(sizes.item_rows[item])]
    assert sorted(arrived) == sorted(expected)
    assert len(arrived) == sizes.item_rows.sum()


@scenarios
def test_memory_in_flight_does_not_grow_with_the_step(seed, world):
    scheduler, _, plan = scenario(seed, world)
    grid, held = scheduler.topology.llm, Counter()
    microbatches_behind = min(grid.interleave, 2) * grid.pp - 1
    behind = -(-microbatches_behind // scheduler.wave_size)  # waves whose gradients the pipeline still holds
    for action in plan.events:
        match action:
            case actions.Forward(stage, _) if plan.learners:
                held[stage % grid.pp] += 1
                assert held[stage % grid.pp] <= grid.stages - stage % grid.pp
            case actions.Backward(stage, _):
                held[stage % grid.pp] -= 1
            case actions.Encode(name, _):
                held[name] += 1
                assert held[name] <= (behind + 2 if name in plan.learners else 1)
            case actions.Exchange(name, _) if name not in plan.learners:
                held[name] -= 1
            case actions.EncoderBackward(name, _):
                held[name] -= 1
    assert not +held


@scenarios
def test_packs_hold_every_sample_once_and_fit(seed, world):
    scheduler, sizes, plan = scenario(seed, world)
    grid, packs = scheduler.topology.llm, [own for replicas in plan.packs for own in replicas]
    assert {len(replicas) for replicas in plan.packs} == {grid.dp}
    assert sorted(sample for own in packs for sample in own.samples) == list(range(len(sizes.tokens)))
    for own in packs:
        assert own.tokens == sizes.tokens[list(own.samples)].sum() + own.filler
        assert own.tokens % grid.slices == 0
        assert own.tokens <= max(scheduler.packing.micro_tokens, 2 * grid.slices) or len(own.samples) == 1


@scenarios
def test_encoder_replicas_are_within_one_item_of_each_other(seed, world):
    scheduler, sizes, plan = scenario(seed, world)
    for name, waves in plan.placements.items():
        loads = np.zeros(scheduler.topology.encoders[name].dp)
        for placement in waves.values():
            np.add.at(loads, placement.source, placement.rows)
            assert np.ptp(loads) <= sizes.item_rows.max()


def test_packs_are_full_and_balanced():
    tokens = np.random.default_rng(0).lognormal(6.2, 0.7, 2048).astype(np.int64) + 1
    sizes = np.array([[own.tokens for own in row] for row in pack(tokens, Packing(16384), Grid(tuple(range(8)), 8))])
    assert sizes.sum() == tokens.sum()
    assert len(sizes) == -(-tokens.sum() // (8 * 16384))
    assert sizes.sum(axis=0).max() < 1.03 * sizes.sum(axis=0).mean()


def pipeline_time(encoder_ranks, microbatches, wave, costs):
    """Of four stages on ranks 0-3, whose passes each take 1. A microbatch is one sample with one item."""
    llm, encoder = Grid((0, 1, 2, 3), pp=4), Grid(encoder_ranks, len(encoder_ranks))
    topology, ones = Topology(max(encoder_ranks) + 1, llm, {"a": encoder}), np.ones(microbatches, dtype=int)
    sizes = Sizes(10 * ones, ones, np.arange(microbatches), 0 * ones, ones, 4 * ones)
    scheduler = StepScheduler(topology, Packing(10), wave, frozenset({"a", "llm"}))
    costs = {actions.Forward: 1.0, actions.Backward: 1.0, **costs}
    spans = simulate(lists_of(scheduler, scheduler.plan(sizes)), topology, lambda action: costs.get(type(action), 0.0))
    return max(span.end for span in spans)


@pytest.mark.parametrize(("encoder_ranks", "encoding"), [((4,), 1.0), ((0, 1, 2, 3), 0.0)])
def test_one_pipeline_runs_through_all_waves(encoder_ranks, encoding):
    """It takes as long as 1F1B alone, after the first wave's features. An encoder on its own rank costs no more."""
    count, stages = 24, 4
    assert pipeline_time(encoder_ranks, count, 4, {actions.Encode: encoding}) == encoding + 2 * (count + stages - 1)


def test_an_encoder_on_its_own_ranks_learns_while_the_pipeline_drains():
    took = pipeline_time((4,), 4, 1, {actions.EncoderBackward: 1.0})
    assert took == 2 * (4 + 4 - 1) + 1  # only the last wave's comes after it
