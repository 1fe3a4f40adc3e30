"""Queues of bytes that are cut without being copied."""

type Buffer = bytes | memoryview

SMALL_BYTES = 8 * 1024  # Up to here, one copy is cheaper than a list of slices.


def take(queue: list[Buffer], size: int) -> list[Buffer]:
    """Remove the first `size` bytes of the queue, or all if it holds fewer, and return them."""
    whole = 0
    for buffer in queue:
        if len(buffer) > size:
            break
        size -= len(buffer)
        whole += 1
    taken = queue[:whole]
    del queue[:whole]
    if size and queue:
        view = memoryview(queue[0])
        taken.append(view[:size])
        queue[0] = view[size:]
    return taken
