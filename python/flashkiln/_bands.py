"""Recognises a traced mask_mod that only bounds the distance from query to key, such as a causal mask or a window.

Such a mask runs as the built-in band. Its kernels have taller tiles, since they keep no registers for a function.
"""

from typing import NamedTuple

from ._trace import Graph

_LARGEST = 2**30  # a larger constant could wrap the function's 32-bit sums


class Band(NamedTuple):
    """How many keys a query sees before its position and after it. None means no limit."""

    left: int | None
    right: int | None


class _Sum(NamedTuple):
    """The integer q * query + k * key + constant."""

    q: int
    k: int
    constant: int

    def plus(self, other: "_Sum", sign: int) -> "_Sum":
        return _Sum(self.q + sign * other.q, self.k + sign * other.k, self.constant + sign * other.constant)


def _sum_at(graph: Graph, node: str, depth: int) -> _Sum | None:
    op, *words = graph.statements[int(node)].split(" ")
    if op in ("q", "k"):
        return _Sum(int(op == "q"), int(op == "k"), 0)
    if op in ("add", "sub") and depth > 0:
        a, b = _sum_at(graph, words[0], depth - 1), _sum_at(graph, words[1], depth - 1)
        return None if a is None or b is None else a.plus(b, 1 if op == "add" else -1)
    if op == "scalar" and words[1] == "int32":
        return _Sum(0, 0, int(graph.numbers[int(words[0][1:])]))
    return None


def _sums_at_most_0(graph: Graph, node: str, depth: int) -> list[_Sum] | None:
    """Return sums that are all at most 0 exactly where the node is true, or None if there are no such sums."""
    op, *words = graph.statements[int(node)].split(" ")
    if op == "bool" and words[0] == "1":
        return []
    if op in ("and", "to_bool") and depth > 0:
        sums = []
        for word in words:
            if (more := _sums_at_most_0(graph, word, depth - 1)) is None:
                return None
            sums += more
        return sums
    if op not in ("lt", "le"):
        return None
    inner, *operands = graph.statements[int(words[0])].split(" ")
    less, greater = _sum_at(graph, operands[0] if inner == "abs" else words[0], depth), _sum_at(graph, words[1], depth)
    if less is None or greater is None:
        return None
    margin = _Sum(0, 0, int(op == "lt")).plus(greater, -1)
    return [margin.plus(less, sign) for sign in ((1, -1) if inner == "abs" else (1,))]


def band_of(graph: Graph, node: int) -> Band | None:
    """Return the band that the mask at this node is, or None if it is anything else."""
    sums = _sums_at_most_0(graph, str(node), depth=8)  # the limit keeps a graph of shared nodes from taking long
    if not sums or any((x.q, x.k) not in ((1, -1), (-1, 1)) or abs(x.constant) > _LARGEST for x in sums):
        return None
    lefts, rights = [-x.constant for x in sums if x.q > 0], [-x.constant for x in sums if x.q < 0]
    if lefts and rights and min(lefts) + min(rights) < 0:
        return None  # a built-in window must hold a key
    return Band(min(lefts) if lefts else None, min(rights) if rights else None)
