"""Writes small CSV logs, and finds the flagged rows of loaded datasets."""

import layouts
import numpy as np


def find_rows(data, key):
    return data["next", key].nonzero()[:, 0].tolist()


def write_csv(path, columns):
    columns = layouts.split_vectors({name: np.asarray(values) for name, values in columns.items()})
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return path
