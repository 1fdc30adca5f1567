"""busy.py SECONDS MEGABYTES keeps one CPU busy and holds that memory. It prints its CPU seconds."""

import sys
import time

held = b"x" * (int(sys.argv[2]) << 20)
began = time.monotonic()
while time.monotonic() < began + float(sys.argv[1]):
    pass
print(time.process_time(), flush=True)
