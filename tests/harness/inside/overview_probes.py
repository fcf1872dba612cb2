"""Looks at the dashboards' data. This module runs inside the kernel."""

import dataclasses
import json
import threading

from gpucells.jupyter import extension


def now():
    return plain(extension.session.runtime.overview())


def plain(overview):
    return json.loads(json.dumps(dataclasses.asdict(overview)))


def sampling():
    return any(thread.name == "gpucells sampler" for thread in threading.enumerate())


class View:
    """A listener that keeps what it is given."""

    def __init__(self):
        self.seen, self.threads = [], set()
        self.close = extension.session.sampler.subscribe(self._take)

    def _take(self, overview):
        self.threads.add(threading.get_native_id())
        self.seen.append(overview)
