"""The wire format and the reading of clients' keys."""

import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from openpi_client import msgpack_numpy

from thinkworld_episodes import Embodiment, InputError
from thinkworld_policy.serving import ServerConfig
from thinkworld_policy.serving.layout import Layout
from thinkworld_policy.serving.wire import MAX_DEPTH, pack, unpack

QUICK = settings(derandomize=True, max_examples=60, deadline=None, database=None)
JOINTS = (*(f"joint_{i}" for i in range(7)), "gripper")
TWO_ARMS = tuple(f"{side}_{i}" for side in ("left", "right") for i in range(7))


def image(shade):
    return np.full((8, 12, 3), shade, np.uint8)


def layout(fixed, wrists=(), state=(), control="joint velocity", **settings):
    embodiment = Embodiment(
        name="robot",
        setup="a robot",
        control=control,
        cameras=(*fixed, *wrists),
        wrist_cameras=wrists,
        state_names=state,
        action_names=state,
        fps=10,
    )
    return Layout(embodiment, ServerConfig(**{"prompt": "Go."} | settings))


def shades(observation):
    return {camera: int(image[0, 0, 0]) for camera, image in observation.images.items()}


@QUICK
@given(
    arrays.arrays(
        st.sampled_from(["u1", "<i8", ">f4", "<f2", "?"]), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_cross_to_and_from_openpis_codec(array):
    for back in (msgpack_numpy.unpackb(pack({"a": array.T})), unpack(msgpack_numpy.packb({"a": array.T}))):
        np.testing.assert_array_equal(back["a"], array.T, strict=True)


@QUICK
@given(st.data())
def test_a_damaged_message_is_read_or_refused(data):
    message = bytearray(pack({"state": np.ones(2), "images": {"a": np.ones((1, 1, 3), "u1")}, "time": 1.0}))
    for _ in range(3):
        message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(InputError):
        assert isinstance(unpack(bytes(message)), dict)


@QUICK
@given(
    st.sampled_from(
        [
            "state",
            "images",
            "image",
            "prompt",
            "time",
            "history",
            "joint_position",
            "observation/image",
            b"key",
        ]
    ),
    st.recursive(
        st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b"]), inner),
        max_leaves=4,
    ),
)
def test_any_value_under_any_key_is_read_or_refused(key, value):
    request = {"image": image(1), "state": [0, 1], key: value}
    with contextlib.suppress(InputError):
        assert layout(("top",), state=("a", "b")).observation(request).state.shape == (2,)


def test_nesting_and_counts_are_limited():
    nested = 0
    for _ in range(MAX_DEPTH - 1):
        nested = [nested]
    assert unpack(msgpack.packb({"a": nested})) == {"a": nested}
    for value, cause in [([nested], "nested"), ([[{}] * 4000] * 20, "values"), ([0] * 5000, "exceeds")]:
        with pytest.raises(ValueError, match=cause):
            unpack(msgpack.packb({"a": value}))


def test_our_names_and_lerobots_need_no_mapping():
    reader = layout(("top", "side"), ("hand",), ("a", "b"))
    own = {"images": {"side": image(2), "top": image(1)}, "state": {"b": 2, "a": 1}, "instruction": "Hi"}
    dotted = {"observation.images.top": image(1), "observation.images.side": image(2)}
    for request in (own, dotted | {"observation.state": [1, 2], "prompt": b"Hi"}):
        observation = reader.observation(request)
        assert shades(observation) == {"top": 1, "side": 2}
        assert (list(observation.state), observation.instruction) == ([1, 2], "Hi")
    assert reader.unused_keys(own | {"rest": True}) == ["rest"]


DROID = {
    "observation/exterior_image_1_left": image(1),
    "observation/wrist_image_left": image(2),
    "observation/joint_position": np.arange(7.0),
    "observation/gripper_position": np.array([7.0]),
}
ALOHA = {
    "state": np.arange(14.0),
    "images": {
        name: image(shade).transpose(2, 0, 1)
        for shade, name in enumerate(("cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist"))
    },
}


def test_openpis_droid_layout():
    cameras = ("exterior_1_left",), ("wrist_left",)
    observation = layout(*cameras, JOINTS).observation(DROID)
    assert shades(observation) == {"exterior_1_left": 1, "wrist_left": 2}
    assert list(observation.state) == list(range(8))
    with pytest.raises(ValueError, match="joint and gripper positions"):
        layout(*cameras, ("x", "y", "z", "roll", "pitch", "yaw", "pad", "gripper")).observation(DROID)
    with pytest.raises(ValueError, match="executes joint velocities"):
        layout(*cameras, JOINTS, "absolute joint").observation(DROID)
    keys = ("observation/gripper_position", "joint_position")
    assert list(
        layout(*cameras, tuple("abcdefgh"), "absolute joint", state_keys=keys).observation(DROID).state
    ) == [
        7,
        *range(7),
    ]


def test_openpis_aloha_layout():
    cameras = ("top",), ("right_wrist", "left_wrist")
    observation = layout(*cameras, TWO_ARMS).observation(ALOHA)
    assert shades(observation) == {"top": 0, "left_wrist": 2, "right_wrist": 3}
    assert observation.images["top"].shape == (8, 12, 3)
    right_first = TWO_ARMS[7:] + TWO_ARMS[:7]
    with pytest.raises(ValueError, match="left arm first"):
        layout(*cameras, right_first).observation(ALOHA)
    state = layout(*cameras, right_first, state_order=TWO_ARMS).observation(ALOHA).state
    assert list(state) == [*range(7, 14), *range(7)]


@pytest.mark.parametrize(
    ("fixed", "wrists", "keys"),
    [
        (("top", "side"), (), ("image", "side")),
        (("top",), ("left", "right"), ("image", "wrist_image")),
        (("top",), ("hand",), ("top", "hnad")),
        (("cam_low",), (), ("cam_high",)),
        (("top",), (), ("image", "top")),
    ],
)
def test_a_camera_is_never_guessed(fixed, wrists, keys):
    with pytest.raises(ValueError, match="--camera"):
        layout(fixed, wrists).observation({f"observation/{key}": image(0) for key in keys})


def test_a_mapping_overrules_names_and_drops_pictures():
    request = {"top": image(0), "left": image(1), "right": image(2), "observation/spare": image(3)}
    swapped = layout(("top",), ("left", "right"), cameras={"left": "right", "right": "left"})
    assert shades(swapped.observation(request)) == {"top": 0, "left": 2, "right": 1}
    chosen = layout(("top",), ("hand",), cameras={"spare": "top", "top": "", "left": "", "right": ""})
    assert shades(chosen.observation(request)) == {"top": 3}


@pytest.mark.parametrize(
    "settings", [{"cameras": {"a": "roof"}}, {"state_order": ("a",)}, {"action_order": ("a", "a")}]
)
def test_a_wrong_mapping_is_refused_at_the_start(settings):
    with pytest.raises(ValueError, match=r"no camera|name each"):
        layout(("top",), state=("a", "b"), **settings)
