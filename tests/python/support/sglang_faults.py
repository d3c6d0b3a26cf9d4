"""A linker whose daemon dies between a lookup and its load."""

import os
import signal
from pathlib import Path

from kvdepot.sglang import KvdepotLinker


class Linker(KvdepotLinker):
    """If the file SOCKET.kill exists, the last rank kills the process that it names."""

    def __init__(self, *arguments, extra_config, **named):
        super().__init__(*arguments, extra_config=extra_config, **named)
        self._order = Path(extra_config["socket"] + ".kill")

    def prefetch(self, transfers):
        if self._identity.rank == self._identity.ranks - 1 and self._order.exists():
            os.kill(int(self._order.read_text()), signal.SIGKILL)
            self._order.unlink()
        return super().prefetch(transfers)
