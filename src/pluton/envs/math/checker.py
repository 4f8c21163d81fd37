"""Compares formulas with math-verify. It runs in a worker, since algebra may not terminate."""

import logging
import re
import resource
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from itertools import product
from typing import Any

from pluton.envs.math.plain import EULER_FORMULA, is_rounded

# The limit is CPU time, so that machine load cannot turn a correct answer into a wrong one.
CPU_SECONDS = 3.0
_MEMORY_BYTES = 4 * 2**30

_E_NOTATION = re.compile(rf"(?<![\w.])(?!{EULER_FORMULA})(\d+(?:\.\d+)?)[eE]([-+]?\d+)")
_DECIMAL = re.compile(r"-?\d*\.\d+")
# The parser would multiply or add the two numbers of `3 4`.
_ADJACENT_NUMBERS = re.compile(r"(?<![\w.])(?<!\\log )[\d.]+ +\d")


class SymbolicChecker:
    def __init__(self) -> None:
        from math_verify import grader

        logging.disable()
        grader.sympy_compare_symbols = _compare_symbols
        _compare_formulas("x+1", "1+x+0")  # slow first calls must not count against an answer
        with suppress(ValueError):  # macOS has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))

    def compare(self, gold_formulas: list[str], answer_formulas: list[str]) -> tuple[bool, str]:
        """Returns whether any gold formula equals any answer formula, and otherwise any error."""
        error_message = ""
        for gold, answer in product(gold_formulas, answer_formulas):
            try:
                if _compare_formulas(gold, answer):
                    return True, ""
            except SyntaxError as error:
                error_message = str(error)
            except Exception as error:  # SymPy raises many types for an answer with no value
                error_message = f"the comparison raised {type(error).__name__}"
        return False, error_message


@lru_cache(maxsize=256)
def _parse_formula(formula: str) -> Any:
    """Returns None for a syntax error. math-verify's `parse` would drop case and suffixes."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
    from latex2sympy2_extended.math_normalization import NormalizationConfig
    from math_verify.grader import should_treat_as_complex

    if _ADJACENT_NUMBERS.search(formula):
        return None
    formula = _E_NOTATION.sub(r"(\1\\times 10^{\2})", formula)
    formula = formula.replace("°", r"^\circ ").replace("%", r"\%")
    formula = re.sub(r"\\text\{[^{}]{3,}\}", lambda match: match[0].lower(), formula)
    formula = re.sub(r"(?:\\Gamma|Γ)(?! ?\()", r"\\text{CapitalGamma}", formula)  # not \gamma
    try:
        return latex2sympy(
            formula,
            is_real=not should_treat_as_complex(formula),
            normalization_config=NormalizationConfig(
                malformed_operators=True, nits=True, boxed="none"
            ),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:  # the parser raises bare `Exception`
        return _parse_formula(formula.rpartition("=")[2]) if formula.count("=") > 1 else None


def _compare_symbols(gold: Any, answer: Any) -> bool:
    """Replaces math-verify's function, which ignores the case of `R_1`, `\\Omega` and `E`."""
    from math_verify.grader import sympy_symbolic_eq
    from sympy import E

    def get_symbol_name(expression: Any) -> str:
        factors = expression.args if expression.is_Mul else [expression]
        name = "".join("e" if factor == E else str(factor) for factor in factors)
        return name.lower() if re.fullmatch("[A-Z][a-z]+", name) and expression.is_Mul else name

    return get_symbol_name(gold) == get_symbol_name(answer) or bool(sympy_symbolic_eq(gold, answer))


def _compare_formulas(gold: str, answer: str) -> bool:
    from math_verify import verify
    from sympy import Expr, Float

    if gold.replace(" ", "") == answer.replace(" ", "") and not _ADJACENT_NUMBERS.search(answer):
        return True
    expected, actual = _parse_formula(gold), _parse_formula(answer)
    if expected is None or actual is None:
        raise SyntaxError(
            f"the {'extracted' if actual is None else 'expected'} answer is not LaTeX"
        )
    if all(isinstance(x, Expr) and not x.is_Matrix and x.is_number for x in (expected, actual)):
        first, second = expected.evalf(30), actual.evalf(30)
        for exact, value, decimal in ((expected, first, answer), (actual, second, gold)):
            is_roundable = value.is_Float and not exact.is_Float and _DECIMAL.fullmatch(decimal)
            if is_roundable and is_rounded(Fraction(str(value)), decimal):
                return True
        # math-verify's tolerance is absolute, so to it all tiny numbers are equal.
        if first.is_finite and "%" not in gold + answer:
            is_close = bool(abs(first - second) <= 1e-13 * abs(first))
            if not is_close or expected.has(Float) or actual.has(Float):
                return is_close
    return bool(
        verify(expected, actual, float_rounding=_count_decimals(gold), timeout_seconds=None)
    )


def _count_decimals(gold: str) -> int:
    """Returns the decimals to which floats in tuples and equations must agree."""
    return max([6, *map(len, re.findall(r"(?<=\.)\d{1,15}", gold))])
