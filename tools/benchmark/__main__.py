import os
import signal

from llvmlite.binding import get_host_cpu_features

if __name__ == "__main__":
    # OpenBLAS reads this as it loads, so before NumPy is imported. Left alone, the copy inside Faiss
    # may not recognise a new CPU, and then runs several times slower.
    if get_host_cpu_features().get("avx512vl"):
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    # So that a terminated run, too, deletes its scratch files, which can be tens of gigabytes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    from tools.benchmark.command import main

    raise SystemExit(main())
