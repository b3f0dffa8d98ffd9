"""The digest by which a tuning record names the code that was measured.

It is taken of TVMScript, so it is stable for one version of TVM. So are records: their device names it.
"""

import hashlib
from collections.abc import Iterable

from tvm import tirx

#: Every option that shapes the text, so that neither the printer's defaults nor its environment do.
_PRINTING = {
    "name": "main",
    "show_meta": False,
    "int_dtype": "int32",
    "float_dtype": "void",
    "verbose_expr": False,
    "indent_spaces": 4,
    "print_line_numbers": False,
    "num_context_lines": -1,
    "syntax_sugar": True,
    "show_object_address": False,
    "show_all_ty": True,
}


def code_digest(functions: Iterable[tirx.PrimFunc]) -> str:
    return hashlib.sha256(
        "".join(function.script(**_PRINTING) for function in functions).encode()
    ).hexdigest()
