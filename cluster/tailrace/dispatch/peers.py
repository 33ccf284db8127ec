"""What a dispatcher shares with those of the other routers, for one model."""

import mmap


class Peers:
    """This one has none."""

    @property
    def is_first(self) -> bool:
        """It counts the events that all of them see."""
        return True

    def queued_elsewhere(self) -> int:
        return 0

    def publish_queued(self, count: int) -> None:
        """How many live requests wait in this router's care."""

    def memory(self, name: str, size: int) -> mmap.mmap:
        """Zeros at first. Peers that ask by one name get the same bytes."""
        return mmap.mmap(-1, size)
