"""LeetCode's node classes, and their JSON forms. It runs in the solution's sandbox."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class ListNode:
    def __init__(self, val: Any = 0, next: Any = None) -> None:
        self.val, self.next = val, next


class TreeNode:
    def __init__(self, val: Any = 0, left: Any = None, right: Any = None) -> None:
        self.val, self.left, self.right = val, left, right


def decode_nodes(value: Any, annotation: str) -> Any:
    """Builds the nodes that `annotation` names from a list, which for a tree is in level order."""
    if "Node" not in annotation or not isinstance(value, list):
        return value
    if "list[" in annotation.lower():
        return [decode_nodes(item, annotation.partition("ist[")[2]) for item in value]
    if "ListNode" in annotation:
        head = None
        for item in reversed(value):
            head = ListNode(item, head)
        return head
    nodes = [None if item is None else TreeNode(item) for item in value]
    children = iter(nodes[1:])
    for node in filter(None, nodes):
        node.left, node.right = next(children, None), next(children, None)
    return nodes[0] if nodes else None


def encode_nodes(value: Any, annotation: str) -> Any:
    """Converts nodes to lists. It is the inverse of `decode_nodes`."""
    if "Node" not in annotation:
        return value
    if "list[" in annotation.lower():
        return [encode_nodes(item, annotation.partition("ist[")[2]) for item in value]
    nodes = [value]
    for node in nodes:
        if node is not None:
            nodes += [node.next] if "ListNode" in annotation else [node.left, node.right]
    while nodes and nodes[-1] is None:
        nodes.pop()
    return [None if node is None else node.val for node in nodes]


def wrap_function(function: Any, parameters: list[str], result_annotation: str) -> Any:
    """Wraps `function` to take and return JSON. If annotated `-> None`, it returns argument 0."""

    def call_function(*values: Any) -> Any:
        arguments = [
            *map(decode_nodes, values, parameters, strict=False),
            *values[len(parameters) :],
        ]
        result = function(*arguments)
        if result_annotation == "None":
            return encode_nodes(arguments[0], parameters[0])
        return encode_nodes(result, result_annotation)

    return call_function
