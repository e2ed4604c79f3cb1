import pytest
import torch

import halfwise as hw

KEYS, LENGTHS, GROUPS = [["a", "b"], ["c"]], [[1, 2], [4]], [["c", "a"], ["b"]]
FIRST, SECOND = torch.ones(2, 3), torch.ones(2, 4)

BAD_DESCRIPTIONS = [
    ({"groups": [["a"], ["x"]]}, ValueError, r"groups\[1\] asks for key 'x', which is in no input"),
    ({"keys": [["a", "b"], ["a"]]}, ValueError, r"key 'a' is in keys\[0\] and again in keys\[1\]"),
    ({"keys": [["a", "a"], ["c"]]}, ValueError, r"key 'a' is in keys\[0\] and again in keys\[0\]"),
    ({"keys": [["a", "b"]]}, ValueError, "keys describes 1 inputs, but lengths describes 2"),
    ({"lengths": [[3], [4]]}, ValueError, r"keys\[0\] has 2 keys, but lengths\[0\] has 1"),
    ({"lengths": [[4, -1], [4]]}, ValueError, "key 'b' has the negative length -1"),
    ({"lengths": [[1, 2], [4.0]]}, TypeError, r"lengths\[1\] must hold integers"),
    ({"lengths": [3, 4]}, TypeError, r"lengths must be a list of lists, but lengths\[0\] is 3"),
    ({"groups": ["ab"]}, TypeError, r"groups must be a list of lists, but groups\[0\] is 'ab'"),
    ({"groups": [["b"], {"c", "a"}]}, TypeError, r"groups must be a list of lists, but groups\[1\] is \{"),
    ({"groups": {("a",), ("c",)}}, TypeError, r"groups must be a list of lists, but is \{"),
    ({"keys": [frozenset("ab"), ["c"]]}, TypeError, r"but keys\[0\] is frozenset"),
    ({"keys": [["a", "b"], [["c"]]]}, TypeError, r"keys\[1\] must hold strings, but holds \['c'\]"),
    ({"groups": [[["a"]]]}, TypeError, r"groups\[0\] must hold strings, but holds \['a'\]"),
    ({"groups": None}, TypeError, "groups must be a list of lists, but is None"),
]

BAD_VALUES = [
    ([FIRST, torch.ones(2, 12)], ValueError, r"values\[1\] has 12 columns, but lengths\[1\] adds up to 4"),
    ([FIRST, torch.ones(5, 4)], ValueError, r"values\[1\] has batch size 5, but values\[0\] has 2"),
    ([FIRST, torch.ones(4)], ValueError, r"values\[1\] must be 2-D, but has shape \[4\]"),
    ([FIRST], ValueError, "got 1 values, but lengths describes 2"),
    ([], ValueError, "values is empty"),
    (FIRST, TypeError, "values must be a list of tensors, but is a Tensor"),
    ([FIRST, None], TypeError, r"values\[1\] must be a tensor, but is a NoneType"),
    ([FIRST, SECOND.to("meta")], ValueError, r"values\[1\] is on meta, but values\[0\] is on cpu"),
    ([FIRST, SECOND.to_sparse()], TypeError, r"values\[1\] must be dense"),
    ([FIRST, SECOND.to(torch.float8_e5m2)], TypeError, "float8_e5m2.* have no common dtype"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_DESCRIPTIONS)
def test_a_bad_description(changes, error, message):
    description = {"keys": KEYS, "lengths": LENGTHS, "groups": GROUPS, **changes}
    with pytest.raises(error, match=message):
        hw.regroup([FIRST, SECOND], **description)
    with pytest.raises(error, match=message):
        hw.nn.Regroup(**description)
    if error is TypeError:
        with pytest.raises(error, match=message):
            hw.compat.fbgemm.kt_regroup_arguments(FIRST, **description)


@pytest.mark.parametrize(("values", "error", "message"), BAD_VALUES)
def test_bad_values(values, error, message):
    with pytest.raises(error, match=message):
        hw.regroup(values, KEYS, LENGTHS, GROUPS)
    with pytest.raises(error, match=message):
        hw.nn.Regroup(KEYS, LENGTHS, GROUPS)(values)


@pytest.mark.parametrize(("source", "target"), [(torch.int32, torch.float16), (torch.float32, torch.int8)])
def test_a_conversion_that_is_not_offered(source, target):
    with pytest.raises(TypeError, match=rf"values\[0\] is {source} and dtype is {target}"):
        hw.regroup([FIRST.to(source), SECOND.to(source)], KEYS, LENGTHS, GROUPS, dtype=target)


@pytest.mark.parametrize("kind", [torch.float32, torch.int64])
@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_a_storage_that_was_freed(kind, kept_bytes):
    freed = torch.ones(2, 4, dtype=kind)
    freed.untyped_storage().resize_(kept_bytes)
    with pytest.raises(RuntimeError, match="freed or resized"):
        hw.regroup([FIRST, freed], KEYS, LENGTHS, GROUPS)


def test_a_nested_tensor():
    nested = torch.nested.nested_tensor(list(SECOND), layout=torch.jagged)
    with pytest.raises(TypeError, match=r"values\[1\] must be dense, but is a nested tensor"):
        hw.regroup([FIRST, nested], KEYS, LENGTHS, GROUPS)


def test_a_key_dim_that_does_not_exist():
    with pytest.raises(ValueError, match="key_dim must be 0 or 1, but is 2"):
        torch.ops.halfwise.regroup([FIRST], "[[3],[]]", None, 2)


def test_vmap_reports_the_sizes_that_the_caller_sees():
    with pytest.raises(ValueError, match=r"batch size 3, but values\[0\] has 2"):
        torch.vmap(lambda x: hw.regroup([FIRST, x], KEYS, LENGTHS, GROUPS))(torch.ones(7, 3, 4))
