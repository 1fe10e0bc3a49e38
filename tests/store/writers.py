"""Writers for test_folder.py, forked from one process so that torch is imported only once.

Each line of input is a folder and a cap on the size of files, or 0; the answers are the writer's
process id and, once it has ended, its exit code.
"""

import errno
import os
import resource
import sys

from actlab import Experiment, train

EXPERIMENT = Experiment(dataset="xor", depth=2, width=4, steps=40, lr=0.1)


def write(folder, cap):
    if cap:
        resource.setrlimit(resource.RLIMIT_FSIZE, (cap, cap))

    def report(step):
        if step == 0:
            print(os.getpid(), flush=True)

    try:
        train(EXPERIMENT, folder=folder, progress=report)
    except OSError as error:
        return errno.EFBIG if error.errno == errno.EFBIG else 1
    return 0


if __name__ == "__main__":
    train(EXPERIMENT.replace(steps=1))
    for line in sys.stdin:
        folder, cap = line.rsplit(maxsplit=1)
        if not (child := os.fork()):
            os._exit(write(folder, int(cap)))
        sys.stdin.readline()  # until then the child is not reaped, so its id cannot be reused
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
