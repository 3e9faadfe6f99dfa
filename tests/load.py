"""A steady load whose every answer is checked."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.cluster import wait_until
from tests.test_cluster.test_survival import LONG, mixed_request, transcript

REQUESTS = [mixed_request(index) for index in range(12)] + [
    {"messages": [{"role": "user", "content": "Go on " * index}], "n": 1 + index % 2}
    | {name: LONG[name] for name in ("max_tokens", "ignore_eos", "seed")}
    for index in range(1, 9)
]


def answers_of(api):
    return [transcript(api, body) for body in REQUESTS]


@contextlib.contextmanager
def steady_load(api, *references, users=4):
    """Each answer must be wholly that of one of the references. Yields the list of which it was, as it grows."""
    done, matched, turns = threading.Event(), [], itertools.count()

    def user():
        while not done.is_set():
            index = next(turns) % len(REQUESTS)
            matched.append([answers[index] for answers in references].index(transcript(api, REQUESTS[index])))

    with ThreadPoolExecutor(users) as pool:
        running = [pool.submit(user) for _ in range(users)]
        try:
            wait_until(lambda: len(matched) >= users or any(each.done() for each in running))
            yield matched
        finally:
            done.set()
        for each in running:
            each.result()
