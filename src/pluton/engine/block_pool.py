"""Allocates the KV cache's blocks, for running requests and the prefix cache alike."""

from collections.abc import Callable, Sequence


class BlockPool:
    def __init__(self, capacity: int, block_size: int, grow: Callable[[], int]) -> None:
        """`grow` allocates more memory and returns its block count, which is 0 if none is free.

        It is called only when no block is free, so a large `capacity` costs nothing until used.
        """
        self.capacity, self.block_size, self._grow = capacity, block_size, grow
        self.max_capacity = capacity  # `capacity` is lowered while the device has no more memory
        self.allocated_count = 0
        self._free_blocks: list[int] = []

    @property
    def used_count(self) -> int:
        return self.allocated_count - len(self._free_blocks)

    @property
    def free_count(self) -> int:
        return self.capacity - self.used_count

    def count_blocks(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def allocate(self, count: int) -> list[int] | None:
        """Returns None, and takes no block, unless `count` blocks are free."""
        while len(self._free_blocks) < count <= self.free_count:
            first = self.allocated_count
            self.allocated_count = min(first + self._grow(), self.capacity)
            self._free_blocks[:0] = reversed(range(first, self.allocated_count))
            if self.allocated_count == first:  # another engine or process took the memory
                self.capacity = first
        if count > self.free_count:
            return None
        return [self._free_blocks.pop() for _ in range(count)]

    def free(self, blocks: Sequence[int]) -> None:
        self._free_blocks += reversed(blocks)
