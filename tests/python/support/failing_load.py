"""A worker class for `vllm serve`, whose last rank's first load fails and writes nothing."""

from unittest.mock import patch

import kvdepot
from support import cpu_kernels


class Worker(cpu_kernels.Worker):
    def init_device(self):
        super().init_device()
        if self.rank == self.parallel_config.world_size - 1:
            _fail_next_load()


def _fail_next_load():
    def load(client, keys, *arguments, **named):
        patched.stop()
        return client.load([key[::-1] for key in keys], *arguments, **named)

    patched = patch.object(kvdepot.Client, "load", load)
    patched.start()
