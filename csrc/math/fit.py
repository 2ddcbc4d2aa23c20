"""Fits the approximations of coefficients.h and prints that file.

Usage: python csrc/math/fit.py | clang-format --assume-filename=x.h > csrc/math/coefficients.h
"""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 50
Function = Callable[[mp.mpf], mp.mpf]


def minimax(
    f: Function, end: float, degrees: tuple[int, int], weight: Function
) -> tuple[list[mp.mpf], list[mp.mpf], mp.mpf]:
    """P/Q on [0, end], exact at 0, with the least weighted relative error (Lawson's iteration)."""
    points = 12 * sum(degrees)
    grid = [end * mp.sin(mp.pi / 2 * (i + 1) / points) ** 3 for i in range(points)]
    values, origin = [f(x) for x in grid], f(mp.mpf(10) ** -30)
    emphasis, last_q = [mp.mpf(1)] * points, [mp.mpf(1)] * points
    for step in range(30):
        rows, targets = [], []
        for x, y, e, d in zip(grid, values, emphasis, last_q, strict=True):
            scale = mp.sqrt(e) * weight(x) / (y * d)
            above = [scale * x ** (k + 1) for k in range(degrees[0])]
            rows.append(above + [-scale * y * x ** (k + 1) for k in range(degrees[1])])
            targets.append(scale * (y - origin))
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(targets))[0])
        p, q = [origin, *solution[: degrees[0]]], [mp.mpf(1), *solution[degrees[0] :]]
        last_q = [mp.polyval(q[::-1], x) for x in grid]
        errors = [
            weight(x) * abs(mp.polyval(p[::-1], x) / (d * y) - 1)
            for x, y, d in zip(grid, values, last_q, strict=True)
        ]
        if step >= 4:
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return p, q, max(errors)


def emit(
    name: str,
    meaning: str,
    f: Function,
    fits: dict[str, tuple[float, int, int]],
    weight: Function = lambda x: mp.mpf(1),
) -> None:
    print(f"// {meaning}\ntemplate <Precision P, class V>\nGLU_INLINE V {name}(V x) {{")
    for index, (precision, (end, *degrees)) in enumerate(fits.items()):
        weigh = weight if precision == "Single" else lambda x: mp.mpf(1)
        p, q, error = minimax(f, end, (degrees[0], degrees[1]), weigh)
        digits = 17 if precision == "Double" else 9
        top, bottom = (f"horner(x, {', '.join(mp.nstr(c, digits) for c in r)})" for r in (p, q))
        test = f"if constexpr (P <= Precision::{precision})" if precision != "Double" else ""
        print(f"{'} else ' if index else ''}{test} {{")
        print(f"// On [0, {end}], relative error {float(error):.1e}.")
        print(f"return quotient<P>({top}, {bottom});" if degrees[1] else f"return {top};")
    print("}\n}\n")


if __name__ == "__main__":
    print("// Written by fit.py. The errors are those of exact arithmetic.\n#pragma once\n")
    print('#include "scalar.h"\n\nnamespace glu::math {\n')
    emit(
        "exp2_of_fraction",
        "2^x.",
        lambda x: 2**x,
        {"Half": (1, 4, 0), "Single": (1, 5, 0), "Double": (1, 10, 0)},
    )
    emit(
        "exp2_secant",
        "(2^x - 1) / x.",
        lambda x: mp.expm1(x * mp.ln2) / x,
        {"Single": (1, 5, 0), "Double": (1, 10, 0)},
    )
    emit(
        "scaled_normal_tail",
        "Phi(-x) exp(x^2 / 2). In single precision the error may be 20 times as large past 2.",
        lambda x: mp.ncdf(-x) * mp.exp(x * x / 2),
        {"Half": (15, 2, 3), "Single": (15, 3, 4), "Double": (39, 9, 10)},
        weight=lambda x: mp.mpf(1) if x <= 2.2 else mp.mpf(1) / 20,
    )
    print("}  // namespace glu::math")
