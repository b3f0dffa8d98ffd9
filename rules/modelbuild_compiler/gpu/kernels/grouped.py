"""Products with weights that are quantized in groups. Each result is a sum over its groups."""

from modelbuild_compiler.gpu.kernels.reduction import write_sums
from modelbuild_compiler.gpu.kernels.writer import Writer
from modelbuild_compiler.ir.kernel import GroupedProduct, Kernel


def write(writer: Writer, kernel: Kernel) -> None:
    assert isinstance(kernel.core, GroupedProduct)
    core, (data, data_scales, data_sums, codes, scales, *zeros) = kernel.core, kernel.inputs
    (*_, width, run), groups, per_byte = codes.shape, data_scales.shape[1], 8 // core.bits
    depth, columns = data.shape[1] // groups, kernel.out.shape[-1]
    stored = writer.load(codes, ["panel", f"k / {run * per_byte}", "place", f"k % {run}"])
    code = stored if per_byte == 1 else f"({stored} >> k / {run} % 2 * 4 & 15)"
    own = ["panel", f"step / {groups // scales.shape[1]}", "place"]
    excess = writer.load(data_sums, ["row", "step"])
    body = [
        f"const I row = i / {columns}, panel = i % {columns} / {width}, place = i % {columns} % {width};",
        f"int sum = {excess if core.zero else 0};",
        "#pragma unroll",
        f"for (int n = 0; n < {depth}; n++) {{",
        f"const I k = step * {depth} + n;",
        f"sum += {writer.load(data, ['row', 'k'])} * {code};",
        "}",
    ]
    product = " + ".join(["(float)sum", *(f"(float){writer.load(view, own)} * {excess}" for view in zeros)])
    scale = f"{writer.load(scales, own)} * {writer.load(data_scales, ['row', 'step'])}"
    write_sums(writer, kernel, "add", "float32", groups, [*body, f"return ({product}) * ({scale});"], True)
