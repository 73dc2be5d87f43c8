def kernels(instruction_set: str, /) -> dict[str, tuple[int, str]]:
    """Each kernel's address and signature. Empty if this machine lacks the instructions."""

def new_thread_pool(threads: int, /) -> object: ...
def run(pool: object, programs: tuple[tuple[bytes, int], ...], /) -> None:
    """Run packed calls, each program on its number of rows, without the GIL."""
