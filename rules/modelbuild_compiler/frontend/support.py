"""Which operators can be compiled. This reads only the nodes' types, and does not import TVM."""

import onnx

from modelbuild_compiler.errors import UnsupportedNode
from modelbuild_compiler.frontend import grouped
from modelbuild_compiler.frontend.narrow import narrow_result
from modelbuild_compiler.frontend.parameters import all_nodes

# Those that TVM or `frontend` converts.
_NAMES = """
Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitCast
BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu Clip Col2Im Concat
ConcatFromSequence Constant ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT
DeformConv DepthToSpace DequantizeLinear Det Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand
Expm1 EyeLike Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool
GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid
HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less
LessOrEqual Log Log1p LogSoftmax LpNormalization LpPool MatMul MatMulInteger Max MaxPool MaxRoiPool MaxUnpool
Mean MeanVarianceNormalization MelWeightMatrix Min Mish Mod Mul Neg Not OneHot Optional OptionalGetElement
OptionalHasElement Or PRelu Pad Pow QLinearConv QLinearMatMul QuantizeLinear RMSNormalization RNN Range
Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign Round STFT Scatter ScatterElements ScatterND Selu
SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength Shape Shrink Sigmoid
Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze Sub Sum Tan
Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""
#: Compiled by way of their definitions in terms of other operators.
_DEFINED = """
Attention CausalConvWithState CenterCropPad FlexAttention GeGLU GroupedMatMul LinearAttention LogCumSumExp
NegativeLogLikelihoodLoss Pack RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU Swish Unpack
"""
EXPANDED = frozenset(_DEFINED.split())
_BY_VALUE = ("Compress", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique")
OPERATORS = frozenset({*_NAMES.split(), *_BY_VALUE, *EXPANDED})
_STEPPED = ("DynamicQuantizeLSTM", "GRU", "LSTM", "LinearAttention", "LogCumSumExp", "RNN")
_NOT_AS_SOURCE = ("BitCast", "MatMulNBits", grouped.OPERATOR, *_STEPPED, *_BY_VALUE)
#: Of the operators that ONNX Runtime adds.
_CONTRIBUTED = """
Attention BiasGelu DequantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul EmbedLayerNormalization FastGelu
FusedMatMul Gelu MatMulInteger16 MatMulIntegerToFloat MatMulNBits QAttention QEmbedLayerNormalization QGemm
QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul
QLinearSigmoid QLinearSoftmax QLinearWhere QuantizeLinear QuickGelu SkipLayerNormalization
"""
_BY_DOMAIN = {
    "": OPERATORS,
    "ai.onnx": OPERATORS,
    grouped.DOMAIN: frozenset({grouped.OPERATOR}),
    "ai.onnx.preview": frozenset({"FlexAttention"}),
    "com.microsoft": frozenset(_CONTRIBUTED.split()),
}


def unsupported_nodes(model: onnx.ModelProto, as_source: bool = False) -> list[UnsupportedNode]:
    """Every node that cannot be compiled. The model's weights need not be loaded."""
    functions = {(function.domain, function.name) for function in model.functions}
    return [
        UnsupportedNode(node.op_type, node_name(node))
        for graph in (model.graph, *model.functions)
        for node in all_nodes(graph)
        if (
            node.op_type not in _BY_DOMAIN.get(node.domain, ())
            and (node.domain, node.op_type) not in functions
        )
        or (as_source and (node.op_type in _NOT_AS_SOURCE or narrow_result(node)))
    ]


def node_name(node: onnx.NodeProto) -> str:
    return node.name or f"the node that computes {node.output[0]}"
