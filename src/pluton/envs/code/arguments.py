"""Finds the arguments whose in-place mutation by a solution must be hidden from the tests."""

import ast
import builtins


def _collect_names(node: ast.AST, solution_names: set[str]) -> tuple[set[str], bool]:
    """Returns the names outside calls of the solution, and whether `node` has such a call."""
    if isinstance(node, ast.Name):
        return {node.id}, False
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) in solution_names:
        return set(), True
    parts = [_collect_names(child, solution_names) for child in ast.iter_child_nodes(node)]
    return {name for names, _ in parts for name in names}, any(call for _, call in parts)


def find_oracle_arguments(nodes: list[ast.AST], solution_names: set[str]) -> set[str]:
    """Returns the arguments from which an expected result is computed, and that no test checks.

    In `assert f(xs) == sorted(xs)`, a solution that clears `xs` and returns [] must not pass.
    """
    arguments = {
        name.id
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in solution_names
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
        for name in ast.walk(argument)
        if isinstance(name, ast.Name)
    }
    if not arguments:
        return arguments
    results = {
        name
        for node in nodes
        if isinstance(node, ast.Assign) and _collect_names(node.value, solution_names)[1]
        for name in _collect_names(node.targets[0], solution_names)[0]
    }
    oracle_names, checked_names = set[str](), set[str]()
    for node in nodes:
        if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
            sides = [_collect_names(s, solution_names) for s in (node.left, node.comparators[0])]
            if len(node.ops) > 1 and not any(_collect_names(node.comparators[-1], solution_names)):
                checked_names |= sides[0][0] | sides[1][0]  # `f(xs) == xs == [1]`
            for (names, is_call), (other_names, is_other_call) in (sides, sides[::-1]):
                if is_other_call or other_names & results:
                    oracle_names |= names
                elif not is_call and not other_names & arguments:
                    checked_names |= names
    return arguments & oracle_names - checked_names - vars(builtins).keys()
