"""What a run needs from the processes that share it. Each framework supplies the collectives."""

from collections.abc import Callable, Sequence
from typing import SupportsFloat, TypeVar

from byolkit.core.data.randomness import seed_global_generators
from byolkit.core.errors import UserError

T = TypeVar("T")


class Processes:
    """One process on its own. To join several, override `gather` and `mean`."""

    rank = 0
    count = 1
    scales_loss = False  # as fp16 does

    def describe(self) -> dict[str, str]:
        """Lines for the start-up summary and for environment.json."""
        return {}

    def seed(self, seed: int) -> None:
        """Seed this process's global random generators. A framework adds its own."""
        seed_global_generators(seed)

    def gather(self, value: T) -> list[T]:
        """Every process's value, in rank order, on all. It travels between the hosts."""
        return [value]

    def mean(self, values: Sequence[SupportsFloat]) -> list[float]:
        """Each number's mean over the processes. On a device this is one transfer to the host."""
        return [float(value) for value in values]

    def broadcast(self, value: T) -> T:
        """The main process's value, on all. It keeps its own, and the others get copies."""
        copies = self.gather([value] if self.rank == 0 else [])[0]
        return value if self.rank == 0 else copies[0]

    def on_main(self, job: Callable[[], T]) -> T:
        """Run `job` on the main process. All wait, and get its result or its UserError."""
        outcomes: list[T | UserError] = []
        if self.rank == 0:
            try:
                outcomes.append(job())
            except UserError as error:
                outcomes.append(error)
        [outcome] = self.broadcast(outcomes)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def main_first(self, job: Callable[[], T]) -> T:
        """Run `job` on all, but on the others only once the main process has filled the caches."""
        results: list[T] = []
        self.on_main(lambda: results.append(job()))
        return results[0] if results else job()
