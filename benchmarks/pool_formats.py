"""Times `label` on the same photos as a directory, tar shards and Parquet files.

python benchmarks/pool_formats.py MODEL IMAGES [COUNT ...]

The JPEG files in IMAGES are repeated to each COUNT.
"""

import sys
import tarfile
import tempfile
from itertools import batched, cycle, islice
from multiprocessing import Process
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pool_size import measure_command

FORMATS = "directory", "tar", "parquet"
IMAGES_PER_SHARD, ROWS_PER_GROUP = 1000, 100


def write_pools(root: Path, images: Path, count: int) -> None:
    for name in FORMATS:
        (root / name).mkdir()
    files = enumerate(islice(cycle(sorted(images.rglob("*.jpg"))), count))
    for number, shard in enumerate(batched(files, IMAGES_PER_SHARD)):
        rows = [{"image": {"bytes": x.read_bytes(), "path": f"{n:07}.jpg"}} for n, x in shard]
        table_path = root / f"parquet/{number}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), table_path, row_group_size=ROWS_PER_GROUP)
        with tarfile.open(root / f"tar/{number}.tar", "w") as archive:
            for row in rows:
                (path := root / "directory" / row["image"]["path"]).write_bytes(
                    row["image"]["bytes"]
                )
                archive.add(path, path.name)


def main(model: str, images: str, *counts: str) -> None:
    print(f"| Images | {' | '.join(FORMATS)} |\n|---|---|---|---|")
    for count in map(int, counts or (300, 3000)):
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            # In another process, because later children would inherit this one's peak memory.
            (writer := Process(target=write_pools, args=(root, Path(images), count))).start()
            writer.join()
            arguments = root, "label", "--model", model, "--images"
            cells = [
                measure_command(*arguments, root / x, "--output", root / f"{x}_store")
                for x in FORMATS
            ]
            print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
