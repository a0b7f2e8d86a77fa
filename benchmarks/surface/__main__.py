import argparse
import itertools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.surface import table
from benchmarks.surface.job import DTYPES, FORMS, JOBS, SIZES, measure


def main():
    parser = argparse.ArgumentParser(description="Time every solver, each in a new process.")
    parser.add_argument("solvers", nargs="*", help="names or their beginnings; all by default")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=SIZES)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--file", type=Path, help="a CSV file to update, and to print whole")
    options = parser.parse_args()
    names = [name for name in JOBS if name.startswith(tuple(options.solvers or [""]))]
    rows = table.load(options.file) if options.file else {}
    # Each row forks from a process that has imported the peers, but has not started JAX.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__package__])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for task in itertools.product(names, options.sizes, options.dtypes):
            print(*task, file=sys.stderr)
            row = pool.submit(measure, *task, options.forms).result()
            rows[table.key_of(row)] = row
            if options.file:
                table.save(options.file, rows)
    table.print_tables(rows)


if __name__ == "__main__":
    main()
