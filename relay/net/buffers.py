"""Queues of bytes that are cut without being copied."""

type Buffer = bytes | memoryview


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
