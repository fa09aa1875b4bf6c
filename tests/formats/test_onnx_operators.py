"""Single ONNX nodes in the twin, against onnxruntime."""

from itertools import product

import onnx
import pytest
import torch

from robustgate.formats.exported.onnx_runtime import Runtime
from robustgate.formats.exported.onnx_twin import NoTwin, Twin

STEPS = (3, 2, 4)
RNN, GRU, LSTM = ([STEPS, (1, n, 4), (1, n, 2), (1, 2 * n)] for n in (2, 6, 8))
BOTH_WAYS = [STEPS, (2, 8, 4), (2, 8, 2), (2, 16)]
LENGTHS = torch.tensor([3, 1], dtype=torch.int32)
ODD = torch.tensor([1.0, torch.nan, torch.inf, -torch.inf])
TIED = [[1.0, 3.0, 3.0, 1.0]]


def both(node, inputs, opset=18, outputs="y"):
    """A tuple stands for random numbers of that shape, and None for an input that is left out."""
    torch.manual_seed(0)
    arrays = {
        name: torch.randn(given) if isinstance(given, tuple) else torch.as_tensor(given)
        for name, given in zip("abcdefgh", inputs, strict=False)
        if given is not None
    }
    names = [name if name in arrays else "" for name in "abcdefgh"[: len(inputs)]]
    parsed = onnx.parser.parse_node(f"y = {node} (a)".replace("'", '"'))
    parsed.input[:], parsed.output[:] = names, outputs
    declared = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(array.numpy().dtype), array.shape
        )
        for name, array in arrays.items()
    ]
    ends = [onnx.ValueInfoProto(name=name) for name in outputs]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([parsed], "g", declared, ends),
        ir_version=10,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    return [kind(model, [*arrays], outputs)(*arrays.values()) for kind in (Twin, Runtime)]


def assert_same(*arguments, **keys):
    torch.testing.assert_close(*both(*arguments, **keys), equal_nan=True)


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("Conv <auto_pad = 'SAME_UPPER', strides = [2, 1]>", [(1, 2, 6, 5), (3, 2, 3, 2)]),
        ("Conv <auto_pad = 'SAME_LOWER'>", [(1, 2, 5), (3, 2, 2)]),
        ("Conv <pads = [0, 1, 2, 0]>", [(1, 2, 6, 5), (3, 2, 3, 2)]),
        ("Gemm <alpha = 2.0, beta = 0.5, transA = 1>", [(3, 2), (3, 4), (4,)]),
        *((name, [(9,)]) for name in ("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh")),
        *((name, [(2, 3, 4)]) for name in ("Tan", "Size", "GlobalMaxPool", "Softmax", "Trilu")),
        *((name, [ODD]) for name in ("IsNaN", "IsInf", "IsInf <detect_negative = 0>")),
        ("Round", [[0.5, 1.5, -2.5, 0.7]]),
        ("Xor", [[True, True, False], [True, False, False]]),
        ("Mod", [[5, -5, 5], [3, 3, -3]]),
        ("Mod <fmod = 1>", [(5,), [0.3]]),
        ("Einsum <equation = '...ij, jk -> ...ki'>", [(2, 3, 4), (4, 5)]),
        ("GatherElements <axis = 1>", [(2, 3), [[-1, 0], [1, 1]]]),
        ("GatherND", [(2, 3, 4), [[[1, -1]], [[0, 2]]]]),
        ("GatherND <batch_dims = 1>", [(2, 3, 4), [[[1], [0]], [[2], [-1]]]]),
        ("ScatterND", [(2, 3, 4), [[1, -1], [0, 1]], (2, 4)]),
        ("ScatterND <reduction = 'add'>", [(3, 4), [[1], [1]], (2, 4)]),
        ("ScatterElements <axis = 1>", [(2, 3), [[-1], [0]], (2, 1)]),
        *(
            (f"ScatterElements <reduction = '{by}'>", [(3,), [1, 1], (2,)])
            for by in ("add", "mul", "max", "min")
        ),
        ("CumSum <exclusive = 1, reverse = 1>", [(2, 3), -1]),
        ("ArgMax <axis = 1, select_last_index = 1>", [TIED]),
        ("ArgMin <axis = -1, keepdims = 0>", [TIED]),
        ("Trilu <upper = 0>", [(3, 4), -1]),
        *((f"Reduce{by} <keepdims = 0>", [STEPS, [0, -1]]) for by in ("L1", "Prod", "SumSquare")),
        *((f"Reduce{by} <noop_with_empty_axes = 1>", [STEPS]) for by in ("L2", "Mean")),
        ("Pad", [(2, 3), [1, -1], 0.5, [-1]]),
        *(
            (f"Pad <mode = '{mode}'>", inputs)
            for mode in ("edge", "reflect")
            for inputs in ([(3, 4), [1, 2, 0, 1]], [STEPS, [2, -1], None, [2]])
        ),
    ],
)
def test_a_node_matches_onnxruntime(node, inputs):
    assert_same(node, inputs)


@pytest.mark.parametrize(
    ("node", "inputs", "opset"),
    [
        ("Softmax", [STEPS], 11),
        ("LogSoftmax <axis = -2>", [STEPS], 12),
        ("Pad <pads = [0, 1, 2, 0], value = 2.0>", [(2, 3)], 10),
        ("Pad <mode = 'wrap'>", [(3, 4), [1, 2, 0, 1]], 19),
        ("RMSNormalization <axis = 1>", [STEPS, (2, 4)], 23),
    ],
)
def test_a_node_follows_its_opset(node, inputs, opset):
    assert_same(node, inputs, opset)


@pytest.mark.parametrize(
    ("node", "inputs", "outputs"),
    [
        ("TopK <largest = 0>", [TIED, [3]], "yz"),
        ("RNN <hidden_size = 2>", RNN, "yz"),
        ("RNN <hidden_size = 2, activations = ['Relu']>", [*RNN, LENGTHS], "yz"),
        ("GRU <hidden_size = 2, direction = 'reverse'>", GRU, "yz"),
        ("GRU <hidden_size = 2, activations = ['Tanh', 'Sigmoid']>", [*GRU, LENGTHS], "yz"),
        ("LSTM <hidden_size = 2>", LSTM[:3], "xyz"),
        ("LSTM <hidden_size = 2, input_forget = 1>", LSTM, "xyz"),
        ("LSTM <hidden_size = 2, activations = ['Tanh', 'Sigmoid', 'Relu']>", LSTM, "xyz"),
        (
            "LSTM <hidden_size = 2, direction = 'bidirectional'>",
            [*BOTH_WAYS, LENGTHS, (2, 2, 2), (2, 2, 2)],
            "xyz",
        ),
    ],
)
def test_every_output_matches(node, inputs, outputs):
    assert_same(node, inputs, outputs=outputs)


@pytest.mark.parametrize("opset", [12, 22])
@pytest.mark.parametrize(
    "kind", ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, "]
)
def test_pooling_with_padding_and_ceil_mode(kind, opset):
    for size, kernel, stride, pads in product((4, 5), (2, 3), (2, 3), ([0, 0], [1, 1], [0, 1])):
        settings = f"kernel_shape = [{kernel}], strides = [{stride}], pads = {pads}, ceil_mode = 1"
        assert_same(f"{kind}{settings}>", [(1, 2, size)], opset)


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("LSTM <hidden_size = 2, clip = 0.1>", LSTM),
        ("LSTM <hidden_size = 2>", [*LSTM, None, None, None, (1, 6)]),
        ("RNN <hidden_size = 2, activations = ['Softsign']>", RNN),
        ("ScatterND <reduction = 'mul'>", [(3, 4), [[1]], (1, 4)]),
        ("BatchNormalization <training_mode = 1>", [STEPS, *[(2,)] * 4]),
    ],
)
def test_a_setting_that_is_not_converted_is_never_ignored(node, inputs):
    with pytest.raises(NoTwin, match="settings that are not converted"):
        both(node, inputs)
