"""A Python thread that competes for the GIL."""

import threading


class BusyThread:
    """Stands for an event loop or a preprocessing thread that never waits."""

    def start(self) -> None:
        self._is_wanted = True
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while self._is_wanted:
            sum(range(200))

    def stop(self) -> None:
        self._is_wanted = False
        self._thread.join()
