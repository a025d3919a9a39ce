import contextlib
import io
import json
import os
import struct
import time
import tracemalloc
import zlib
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from PIL import Image

from agents import InputError
from runners.convert import convert, describe
from runners.formats import unity, unity_messages
from tests import support

HAND_MADE = bytes.fromhex(
    "09 08 01 12 01 74 18 02 20 01"
    + " 00" * 23
    + "0c 3a 01 62 4a 07 08 01 10 01 1a 01 02"
    + "1a 0a 0d 6a 0b 0a 01 01 22 06 0a 04 00 00 80 3f 12 09 32 04 00 00 00 00 3a 01 00"
    + "21 0a 14 3d 00 00 80 3f 40 01 6a 0b 0a 01 01 22 06 0a 04 00 00 80 bf"
    + "12 09 32 04 00 00 00 3f 3a 01 01"
)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 6), np.uint8)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def frame(body):
    return varint(len(body)) + body


def field(number, value):
    if isinstance(value, float):
        return varint(8 * number + 5) + struct.pack("<f", value)
    if isinstance(value, bytes):
        return varint(8 * number + 2) + frame(value)
    return varint(8 * number) + varint(int(value))


def ints(number, values):
    return field(number, b"".join(map(varint, values)))


def floats(number, values):
    return field(number, np.asarray(values, "<f4").tobytes())


def numbers(*values, shape=None):
    return ints(1, shape or [len(values)]) + field(4, floats(1, values))


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def picture(shape, data, channel_map=()):
    return ints(1, shape) + field(2, 1) + field(3, data) + ints(5, channel_map)


def record(*seen, action=b"", reward=0.0, done=False, timed_out=False, blocked=()):
    info = field(10, -7) + field(7, reward) + field(8, done) + field(9, timed_out)
    info += ints(11, blocked) + b"".join(field(13, one) for one in seen)
    return frame(field(2, action) + field(1, info))


def brain(width=0, branches=()):
    return field(9, field(1, width) + field(2, len(branches)) + ints(3, branches))


def demo(records, actions=None, count=None, version=1):
    meta = field(1, version) + field(3, len(records) if count is None else count)
    return frame(meta).ljust(33, b"\0") + frame(actions or brain(1)) + b"".join(records) + meta


def counting(length, done=(), timed_out=(), without_action=()):
    """Record t holds the observation t, the action t / 16 and the reward t."""
    return [
        record(
            numbers(t),
            action=b"" if t in without_action else floats(6, [t / 16]),
            reward=float(t),
            done=t in done,
            timed_out=t in timed_out,
        )
        for t in range(length)
    ]


@pytest.fixture
def read(tmp_path):
    def read(data, *alignment):
        (path := tmp_path / "made.demo").write_bytes(data)
        return unity.read(path, *alignment)

    return read


def outline(result):
    return [
        (e.observations[:, 0].tolist(), (e.actions[:, 0] * 16).tolist(), e.terminated)
        for e in result.recording.episodes
    ]


@pytest.mark.parametrize(
    ("name", "records", "reward_sum", "lengths", "ends", "shape", "actions", "alignment"),
    [
        ("test4", 25, 2.4, [24], 0, (8,), Box(-1.0, 1.0, (2,)), "next"),
        ("ExpertBasic", 73, 9.28, [7] * 10 + [2], 10, (20,), Discrete(3), "same"),
        ("testdcvis", 38, 0, [37], 0, (84, 84, 3), MultiDiscrete([3, 3, 3, 2]), "same"),
    ],
)
def test_real_files(name, records, reward_sum, lengths, ends, shape, actions, alignment, tmp_path):
    source = Path(os.environ.get("LEVODOPA_DATA", tmp_path), "unity", f"{name}.demo")
    if not source.exists():
        pytest.skip("LEVODOPA_DATA does not hold the Unity recordings.")
    result = convert(source, tmp_path / "out")
    assert (result["records"], result["episodes"]) == (records, len(lengths))
    assert result["reward_sum"] == pytest.approx(reward_sum, abs=1e-5)
    assert result["alignments"] == {source.name: alignment}
    dataset = minari.MinariDataset(tmp_path / "out/data")
    assert (dataset.observation_space.shape, dataset.action_space) == (shape, actions)
    assert [len(episode) for episode in dataset] == lengths
    assert sum(episode.terminations.sum() for episode in dataset) == ends
    assert all(dataset.observation_space.contains(seen) for seen in dataset[0].observations)
    if name == "ExpertBasic":
        # The expert walks one cell to the right for each choice 2.
        assert set(np.diff(dataset[0].observations[:-1].argmax(-1))) == {1}
        assert set(dataset[0].actions) == {2}


def test_the_command_converts_the_hand_made_file(tmp_path, monkeypatch):
    assert len(HAND_MADE) == 107
    (source := tmp_path / "misnamed.pkl").write_bytes(HAND_MADE)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    flags = f"--input={source}", f"--output={tmp_path}/unity/one-v0", "--json"
    run = support.run_python("-m", "runners.convert", *flags)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert (result["episodes"], result["records"], result["reward_sum"]) == (1, 2, 1.0)
    assert "episodes 1, steps 1" in describe(result)
    dataset = minari.load_dataset("unity/one-v0")
    assert dataset.id == "unity/one-v0"
    assert dataset.action_space == Dict(continuous=Box(-1.0, 1.0, (1,)), discrete=Discrete(2))
    (episode,) = dataset
    assert episode.observations.tolist() == [[1.0], [-1.0]]
    actions = {name: part.tolist() for name, part in episode.actions.items()}
    assert actions == {"continuous": [[0.5]], "discrete": [1]}
    assert (episode.rewards, episode.terminations, episode.truncations) == (1.0, True, False)


def test_the_next_record_holds_the_action_if_the_last_has_one(read):
    result = read(demo(counting(8, done=(2, 3, 5), timed_out=(5,))))
    assert outline(result) == [
        ([0, 1, 2], [1, 2], True),
        ([4, 5], [5], False),
        ([6, 7], [7], False),
    ]
    assert [e.rewards.tolist() for e in result.recording.episodes] == [[1, 2], [5], [7]]
    assert (result.records, result.reward_sum) == (8, 28)


def test_the_same_record_holds_the_action_if_the_last_has_none(read):
    data = demo(counting(5, done=(2,), without_action=(4,)))
    assert outline(read(data)) == [([0, 1, 2], [0, 1], True), ([2, 3, 4], [2, 3], False)]
    assert outline(read(data, "next")) == [([0, 1, 2], [1, 2], True)]
    assert outline(read(demo(counting(3)), "same")) == [([0, 1, 2], [0, 1], False)]


def test_a_timeout_does_not_lead_into_the_next_episodes_start(read):
    result = read(demo(counting(6, done=(3,), timed_out=(3,), without_action=(5,))))
    assert outline(result) == [([0, 1, 2], [0, 1], False), ([3, 4, 5], [3, 4], False)]


def test_a_record_without_an_action_breaks_its_episode(read):
    result = read(demo(counting(5, without_action=(2,))))
    assert outline(result) == [([0, 1], [1], False), ([2, 3, 4], [3, 4], False)]


def test_the_header_says_where_the_records_end(read):
    assert read(demo(counting(4), count=3)).records == 3
    assert read(demo(counting(4), count=0, version=0)).records == 4
    assert read(bytes(33) + frame(brain(1)) + b"".join(counting(4))).records == 4


@pytest.mark.parametrize(
    ("actions", "action", "space", "expected"),
    [
        (ints(3, [2]) + field(6, 1), floats(1, [0.5, -1]), Box(-1.0, 1.0, (2,)), [0.5, -1]),
        (ints(3, [3]) + field(1, 20), floats(1, [2]), Discrete(3), 2),
        (field(3, 3) + field(3, 2), field(1, 2.0) + field(1, 1.0), MultiDiscrete([3, 2]), [2, 1]),
        (ints(3, [9]) + brain(0, [3]), floats(1, [0]) + field(7, 2), Discrete(3), 2),
        (brain(0, [3, 2]), floats(1, [2, 1]), MultiDiscrete([3, 2]), [2, 1]),
    ],
    ids=["old continuous", "old discrete", "unpacked", "new wins", "new space and old action"],
)
def test_old_and_new_actions(actions, action, space, expected, read):
    recording = read(demo([record(numbers(0), action=action)] * 2, actions)).recording
    assert recording.action_space == space
    (chosen,) = recording.episodes[0].actions
    assert chosen.tolist() == expected and space.contains(chosen)


@pytest.mark.parametrize(
    ("shape", "channel_map", "expected"),
    [
        ((4, 5, 3), (), PIXELS[..., :3]),
        ((3, 4, 5), (), PIXELS[..., :3]),
        ((4, 5, 1), (), PIXELS[..., :3].mean(-1, keepdims=True)),
        ((4, 5, 4), (), PIXELS[..., :4]),
        ((2, 4, 5), (1, 1, 1, -1, 0, -1), np.dstack([PIXELS[..., 4], PIXELS[..., :3].mean(-1)])),
    ],
)
def test_pictures(shape, channel_map, expected, read):
    seen = picture(shape, png(PIXELS[..., :3]) + png(PIXELS[..., 3:]), channel_map)
    recording = read(demo([record(seen, action=floats(6, [0]))] * 2)).recording
    assert recording.observation_space == Box(0.0, 1.0, expected.shape)
    np.testing.assert_allclose(recording.episodes[0].observations[1], expected / 255, 1e-6)


def rich(masks=((), (0, 1, 0, 1, 0)), choice=1):
    seen = numbers(*range(6), shape=[2, 3]), numbers(), picture((4, 5, 3), png(PIXELS[..., :3]))
    action = floats(6, [0.5]) + ints(7, [choice, 0])
    return demo([record(*seen, action=action, blocked=m) for m in masks], brain(1, [3, 2]))


def test_a_folder_with_masks_and_an_action_out_of_range(tmp_path, capsys):
    (tmp_path / "a.demo").write_bytes(rich(masks=[(), ()], choice=3))
    (tmp_path / "b.demo").write_bytes(rich())
    (tmp_path / "b.demo.meta").write_text("fileFormatVersion: 2")
    result = convert(tmp_path, tmp_path / "my data")
    assert (result["episodes"], result["records"], result["actions_out_of_range"]) == (2, 4, 1)
    assert "kept as recorded: 1." in capsys.readouterr().err
    dataset = minari.MinariDataset(tmp_path / "my data/data")
    seen = Tuple([Box(-np.inf, np.inf, (2, 3)), Box(0.0, 1.0, (4, 5, 3))])
    assert dataset.observation_space == Dict(observation=seen, action_mask=MultiBinary(5))
    first, second = dataset
    assert first.actions["discrete"].tolist() == [[3, 0]]
    assert first.observations["action_mask"].tolist() == [[1] * 5] * 2
    assert second.observations["action_mask"].tolist() == [[1] * 5, [1, 0, 1, 0, 1]]
    assert second.observations["observation"][0][0].tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(InputError, match="already exists"):
        convert(tmp_path, tmp_path / "my data")
    (tmp_path / "c.demo").write_bytes(HAND_MADE)
    with pytest.raises(InputError, match=r"c\.demo has the spaces"):
        convert(tmp_path, tmp_path / "other")


def claiming(side):
    """Returns a tiny PNG whose header states a size."""
    data = png(PIXELS[..., :3])
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def of(*seen, count=2, actions=None, **fields):
    return demo([record(*seen, **{"action": floats(6, [0]), **fields})] * count, actions)


SMALL = picture((4, 5, 3), png(PIXELS[..., :3]))
REFUSED = {
    "is empty": b"",
    "unknown format": b"PK\3\4" * 20,
    "declares no actions": bytes(500),
    "cut off in record 2": HAND_MADE[:-1],
    "cut off in its description": HAND_MADE[:20],
    "version is 2": demo(counting(2), version=2),
    "holds no records": demo([]),
    "form a step": demo(counting(1)),
    "holds no observation": of(numbers()),
    "holds 1 values": of(numbers(1, shape=[2])),
    "record 2, an observation is missing": demo([*counting(1), record()]),
    "observation is NaN": of(numbers(np.nan)),
    "reward is NaN": of(numbers(1), reward=np.inf),
    "does not hold the 1 continuous": of(numbers(1), action=floats(6, [0, 0])),
    "not a whole number": of(numbers(1), actions=brain(0, [2]), action=floats(1, [0.5])),
    "mask covers 1 of 5": rich(masks=[(1,)]),
    "is not a PNG": of(picture((4, 5, 3), b"GIF89a")),
    "PNG is damaged": of(picture((4, 5, 3), png(PIXELS[..., :3])[:-20])),
    "holds a 4 by 5 PNG": of(picture((5, 4, 3), png(PIXELS[..., :3]))),
    "fewer than the 2 PNGs": of(picture((4, 5, 4), png(PIXELS[..., :3]))),
    "map does not fill": of(picture((4, 5, 3), png(PIXELS[..., :3]), (0, 0, 2))),
    "unlike the first": demo([record(SMALL), record(picture((4, 5, 3), claiming(50_000)))]),
    "limit of 1,000,000": demo(counting(2), count=2**30),
    "limit of 4,194,304": of(picture((50_000, 50_000, 3), claiming(50_000))),
    "limit of 2,048 MiB": of(picture((1000, 1000, 3), claiming(1000)), count=200),
    "limit of 256": of(*[numbers(1)] * 257),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_the_cause_and_nothing_is_written(cause, tmp_path):
    (source := tmp_path / "bad.demo").write_bytes(REFUSED[cause])
    with pytest.raises(InputError, match=cause):
        convert(source, tmp_path / "new/out")
    assert list(tmp_path.iterdir()) == [source]


def test_oversized_files_and_records_are_refused(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="limit of 8 MiB"):
        read(demo([frame(bytes(unity_messages.MAX_FRAME_BYTES + 1))]))
    os.truncate(tmp_path / "made.demo", unity.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        unity.read(tmp_path / "made.demo")
    monkeypatch.setattr(unity_messages, "MAX_RECORDS", 3)
    with pytest.raises(InputError, match="limit of 3"):
        read(demo(counting(4), count=0))


def test_wrong_arguments_are_refused(tmp_path):
    for source, options, cause in [
        (tmp_path, {}, "no .demo file"),
        (tmp_path / "absent", {}, "no file and no folder"),
        (tmp_path, {"alignment": "last"}, "--alignment must be"),
        (tmp_path, {"action_limit": 0.4}, "is for policies"),
    ]:
        with pytest.raises(InputError, match=cause):
            convert(source, tmp_path / "out", **options)


def test_every_cut_is_refused(read):
    for length in range(len(HAND_MADE)):
        with pytest.raises(InputError):
            read(HAND_MADE[:length])


@pytest.mark.parametrize("valid", [HAND_MADE, rich()], ids=["hand-made", "rich"])
def test_a_mutated_file_gives_a_result_or_an_input_error(valid, read):
    random, accepted, start = np.random.default_rng(0), 0, time.process_time()
    read(valid)
    tracemalloc.start()
    try:
        for _ in range(150):
            data = bytearray(valid)
            for place in random.integers(len(data), size=random.integers(1, 4)):
                data[place : place + random.choice([1, 1, 1, 0, 3])] = random.bytes(1)
            with contextlib.suppress(InputError):
                accepted += bool(read(bytes(data)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0 < accepted < 150 and peak < 20e6 and time.process_time() - start < 20
