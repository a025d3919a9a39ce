from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from agents import InputError
from agents.policy import tensor_file
from agents.policy.tensor_file import DamagedFileError


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(9, dtype=np.int8)[::2],
        np.float32(1.5),
        np.zeros((0, 3), np.uint8),
        np.array([True, False]),
        np.array([1.5, -2], jnp.bfloat16),
    ],
    ids=["transposed", "strided", "scalar", "empty", "bool", "bfloat16"],
)
def test_an_array_comes_back_as_it_was(tmp_path, array):
    checksum = tensor_file.write(tmp_path / "file", "test", {"note": "é"}, {"a/b": array})
    contents = tensor_file.read(tmp_path / "file", "test")

    np.testing.assert_array_equal(contents.arrays["a/b"], array, strict=True)
    assert contents.header == {
        "kind": "test",
        "format_version": tensor_file.FORMAT_VERSION,
        "note": "é",
    }
    assert contents.checksum == checksum


def test_no_cut_and_no_flipped_bit_goes_unnoticed(tmp_path):
    path = tmp_path / "file"
    tensor_file.write(path, "test", {"step": 7}, {"a": np.arange(3.0), "b": np.int32([4])})
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        for damaged in (whole[:index], whole[:index] + bytes([byte ^ 1]) + whole[index + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="file") as refusal:
                tensor_file.read(path, "test")
            assert refusal.type is DamagedFileError or "format version 3" in str(refusal.value)


@pytest.mark.parametrize("metadata", [None, {"levodopa": "[]"}, {"levodopa": '{"kind": "other"}'}])
def test_another_kind_of_file_is_named(tmp_path, metadata):
    safetensors.numpy.save_file({"a": np.zeros(1)}, tmp_path / "file", metadata)
    with pytest.raises(InputError, match="is not a Levodopa test file"):
        tensor_file.read(tmp_path / "file", "test")


def test_a_forbidden_file_is_not_taken_for_a_damaged_one(tmp_path):
    tensor_file.write(path := tmp_path / "a.safetensors", "policy", {}, {"a": np.zeros(2)})
    # Root may read any file, so the refusal is staged.
    with (
        mock.patch.object(type(path), "open", side_effect=PermissionError),
        pytest.raises(InputError, match="permission denied") as raised,
    ):
        tensor_file.read(path, "policy")
    assert not isinstance(raised.value, tensor_file.DamagedFileError)
