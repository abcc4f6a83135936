import random

import pytest
import torch
from builders import make_transitions
from tensordict import TensorDict
from torchrl.envs import RewardScaling

from torchrl_suf.data import MixedReplayBuffer
from torchrl_suf.errors import InputError


def make_tagged_rows(tags, done=None):
    tags = torch.as_tensor(tags, dtype=torch.float32)
    done = torch.zeros(*tags.shape, 1, dtype=torch.bool) if done is None else torch.as_tensor(done).unsqueeze(-1)
    return TensorDict(tag=tags, next={"done": done, "terminated": done}, batch_size=tags.shape)


@pytest.mark.parametrize("ratio", [0, 0.2, 0.5, 1])
def test_rows_are_sampled_independently(ratio):
    buffer = MixedReplayBuffer(make_tagged_rows([-1] * 1000), 10, offline_ratio=ratio, batch_size=100)
    assert (buffer.sample()["tag"] == -1).all(), "all samples must be offline before any online row is added"
    buffer.extend(make_tagged_rows([1, 2, 3]))
    tags = torch.stack([buffer.sample()["tag"] for _ in range(400)])
    offline_counts = (tags == -1).sum(1).float()
    assert offline_counts.mean() == pytest.approx(100 * ratio, abs=0.8 if 0 < ratio < 1 else 0)
    assert offline_counts.var() == pytest.approx(100 * ratio * (1 - ratio), rel=0.25)  # binomial variance
    for tag in (1, 2, 3):
        assert (tags == tag).float().mean() == pytest.approx((1 - ratio) / 3, abs=0.01)


def test_wraparound_keeps_offline_rows_and_newest_online_rows():
    generator = random.Random(0)
    for _ in range(20):
        capacity, written = generator.randint(1, 12), 0
        buffer = MixedReplayBuffer(make_tagged_rows([-1, -2, -3]), capacity)
        for _ in range(6):
            count = generator.randint(1, 15)
            buffer.extend(make_tagged_rows(range(written, written + count)))
            written += count
            assert buffer[:3]["tag"].tolist() == [-1, -2, -3]
            assert buffer[buffer.online_index()]["tag"].tolist() == list(range(written))[-capacity:]


@pytest.mark.parametrize("by_trajectory_id", [False, True])
def test_online_index_groups_interleaved_rows_by_episode(by_trajectory_id):
    buffer = MixedReplayBuffer(make_tagged_rows([0, 0, 0], [False, True, False]), 20)
    for tags, done, ids in [
        ([[10, 11], [20, 21]], [[False, False], [False, True]], [[7, 7], [8, 8]]),
        ([[12, 30], [40, 41]], [[True, False], [False, False]], [[7, 9], [5, 5]]),
    ]:
        batch = make_tagged_rows(tags, done)
        buffer.extend(
            batch.set(("collector", "traj_ids"), torch.tensor(ids)).reshape(-1) if by_trajectory_id else batch
        )
    rows = buffer[buffer.online_index()]
    assert rows["tag"].tolist() == [10, 11, 12, 20, 21, 30, 40, 41]
    assert buffer[:3]["episode"].tolist() + rows["episode"].tolist() == [0, 0, 1, 2, 2, 2, 3, 3, 4, 5, 5]


def test_extra_keys_are_stored_and_can_be_relabeled():
    buffer = MixedReplayBuffer(
        make_tagged_rows([1]), 5, offline_ratio=0, prepare=lambda rows: rows.set("return_to_go", 10 * rows["tag"])
    )
    buffer.extend(make_tagged_rows([2]).set("unknown", torch.ones(1)))
    assert buffer[:]["return_to_go"].tolist() == [10, 20]
    buffer.set_at_("return_to_go", torch.tensor([7.0]), buffer.online_index())
    assert (buffer.sample()["return_to_go"] == 7).all()


def test_transform_applies_to_offline_and_online_rows():
    row = make_transitions(1)
    buffer = MixedReplayBuffer(row, 5, transform=RewardScaling(0, 3, in_keys=[("next", "reward")]))
    buffer.extend(row.apply(lambda value: value.double() if value.is_floating_point() else value))
    rewards = buffer.sample()["next", "reward"]
    assert rewards.dtype == torch.float32
    assert (rewards == 3 * row["next", "reward"]).all()


@pytest.mark.parametrize("online_rows", [0, 3, 7])
def test_state_dict_round_trip_preserves_samples(online_rows):
    first, second = (MixedReplayBuffer(make_tagged_rows([-1] * 50), 5) for _ in range(2))
    second.extend(make_tagged_rows([99, 99]))
    for tag in range(online_rows):
        first.add(make_tagged_rows(tag))
    assert len(first.state_dict()["online"]["tag"]) == min(online_rows, 5)
    second.load_state_dict(first.state_dict())
    samples = []
    for buffer in (first, second):
        buffer.extend(make_tagged_rows([8]))
        torch.manual_seed(0)
        samples.append(buffer.sample())
    assert (samples[0] == samples[1]).all()


def test_buffer_rejects_invalid_input():
    with pytest.raises(InputError, match="offline_ratio"):
        MixedReplayBuffer(make_tagged_rows([1]), 5, offline_ratio=1.5)
    with pytest.raises(InputError, match="terminated"):
        MixedReplayBuffer(make_tagged_rows([1]).exclude(("next", "terminated")), 5)
    with pytest.raises(InputError, match=r"lacks \['tag'\]"):
        MixedReplayBuffer(make_tagged_rows([1]), 5).extend(make_tagged_rows([2]).exclude("tag"))


def make_chain(tags, done):
    """Returns transitions whose observation and reward equal the tag, and whose next observation is tag + 1."""
    rows = make_tagged_rows(tags, done)
    tags = rows["tag"][..., None]
    rows["next"].update({"observation": tags + 1, "reward": tags, "terminated": rows["next", "done"] & (tags % 2 == 0)})
    return rows.set("observation", tags)


def summarize_n_steps(rows):
    columns = ("observation", "steps_to_next_obs", ("next", "reward"), ("next", "observation"), ("next", "terminated"))
    return {start: tuple(rest) for start, *rest in torch.cat([rows[key] for key in columns], 1).tolist()}


def test_n_steps_stop_at_episode_ends_and_dataset_gaps():
    dataset = make_chain([1, 2, 3, 4, 5, 6, 9, 10], [False] * 3 + [True] + [False] * 4)
    assert summarize_n_steps(MixedReplayBuffer(dataset, 1, n_steps=3, gamma=0.5).sample()) == {
        1: (3, 1 + 2 / 2 + 3 / 4, 4, False),
        2: (3, 2 + 3 / 2 + 4 / 4, 5, True),
        3: (2, 3 + 4 / 2, 5, True),
        4: (1, 4, 5, True),
        5: (2, 5 + 6 / 2, 7, False),
        6: (1, 6, 7, False),
        9: (2, 9 + 10 / 2, 11, False),
        10: (1, 10, 11, False),
    }


def test_n_steps_follow_interleaved_episodes_after_wraparound_and_reload():
    generator = random.Random(0)
    for _ in range(30):
        env_count, steps, capacity = generator.randint(1, 3), generator.randint(2, 4), generator.randint(1, 30)
        settings = {"offline_ratio": 0, "batch_size": 1000, "n_steps": steps, "gamma": 0.5}
        buffer, written, ends, time_step = MixedReplayBuffer(make_chain([-5], [False]), capacity, **settings), [], {}, 0
        for _ in range(6):
            length = generator.randint(1, 4)
            tags = [[100 * env_index + time_step + step for step in range(length)] for env_index in range(env_count)]
            done = [[ends.setdefault(tag, generator.random() < 0.2) for tag in env_tags] for env_tags in tags]
            buffer.extend(make_chain(tags, done))
            written, time_step = written + [tag for env_tags in tags for tag in env_tags], time_step + length
            expected = {}
            for tag in written[-capacity:]:
                path = [tag]
                while len(path) < steps and not ends[path[-1]] and path[-1] + 1 in ends:
                    path.append(path[-1] + 1)
                reward = sum(step * 0.5**offset for offset, step in enumerate(path))
                expected[tag] = (len(path), reward, path[-1] + 1, ends[path[-1]] and path[-1] % 2 == 0)
            assert summarize_n_steps(buffer.sample()) == expected
            if generator.random() < 0.3:
                saved, buffer = buffer.state_dict(), MixedReplayBuffer(make_chain([-5], [False]), capacity, **settings)
                buffer.load_state_dict(saved)


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 2)])
def test_extend_with_empty_batch_is_a_no_op(shape, n_steps):
    buffer = MixedReplayBuffer(make_transitions(10), 10, n_steps=n_steps, gamma=0.9)
    empty_batch = (
        make_transitions(4).reshape(2, 2)[: shape[0], : shape[-1]] if len(shape) == 2 else make_transitions(4)[:0]
    )
    assert buffer.extend(empty_batch).tolist() == [] and len(buffer) == 10
    assert buffer.extend(make_transitions(2)).tolist() == [10, 11]
