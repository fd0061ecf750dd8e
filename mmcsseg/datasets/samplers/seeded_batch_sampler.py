"""Training batches that depend only on the seed, the step and the iteration."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


def derive_seed(*keys: int) -> int:
    """Return a 32-bit seed that is statistically independent for distinct ``keys``."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


@dataclass
class SeededBatchSampler:
    """Yields one list of (image index, augmentation seed) per iteration.

    The ranks divide one infinite sequence of shuffled epochs among them. Batches are therefore full
    for any number of images, and resuming reads no image twice.

    Args:
        num_images: The size of the dataset.
        batch_size: The batch size of each rank.
        iterations: The total number of iterations.
        seed: The seed of the shuffling and the augmentation.
        start_iteration: The iteration at which to start.
        rank: The rank of this process.
        world_size: The number of processes.
    """

    num_images: int
    batch_size: int
    iterations: int
    seed: int
    start_iteration: int = 0
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return self.iterations

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        @lru_cache(maxsize=1)
        def shuffle_epoch(epoch: int) -> list[int]:
            return np.random.default_rng([self.seed, epoch]).permutation(self.num_images).tolist()

        for iteration in range(self.start_iteration, self.iterations):
            start = (iteration * self.world_size + self.rank) * self.batch_size
            batch = []
            for sample_index in range(start, start + self.batch_size):
                epoch, offset = divmod(sample_index, self.num_images)
                batch.append((shuffle_epoch(epoch)[offset], derive_seed(self.seed, sample_index)))
            yield batch
