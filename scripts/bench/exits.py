"""Counts the exit statuses of a script that ends just after reading metrics, on a busy machine.

.venv/bin/python scripts/bench/exits.py RUN [TIMES]
"""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from distrl import machine

SCRIPT = "import sys, distrl; distrl.load_run(sys.argv[1]).metrics()"

if __name__ == "__main__":
    run, times = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 200
    commands = [[sys.executable, "-c", SCRIPT, run]] * times
    with ThreadPoolExecutor(3 * machine.cores()) as pool:
        print(dict(Counter(pool.map(subprocess.call, commands))))
