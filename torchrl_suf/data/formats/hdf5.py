"""Opens untrusted HDF5 files safely, and traverses layouts with one group per episode."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from torchrl_suf.data.limits import MAX_NESTING, require_at_most, require_plausible_size
from torchrl_suf.data.reader import ColumnTree
from torchrl_suf.errors import InputError

IMAGE_DIMENSIONS = 4  # including the step dimension


def open_hdf5(path: Path) -> h5py.File:
    """Opens `path`, rejecting files that exceed the size limits, have link cycles or reference other files."""
    file = h5py.File(path, "r")
    try:
        require_plausible_size(_count_declared_bytes(file.id, 0, set()), path.stat().st_size)
    except BaseException:
        file.close()
        raise
    return file


def _count_declared_bytes(group: h5py.h5g.GroupID, depth: int, visited: set[int]) -> int:
    require_at_most(depth, MAX_NESTING, "levels of nesting")
    if hash(group) in visited:
        raise InputError("an HDF5 group is linked twice")
    visited.add(hash(group))
    total = 0
    for name in group:
        if group.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise InputError(f"the entry {name.decode(errors='replace')} is a link, and links are not followed")
        node = h5py.h5o.open(group, name)
        if isinstance(node, h5py.h5g.GroupID):
            total += _count_declared_bytes(node, depth + 1, visited)
        elif isinstance(node, h5py.h5d.DatasetID):
            storage = node.get_create_plist()
            if storage.get_external_count() or storage.get_layout() == h5py.h5d.VIRTUAL:
                raise InputError(f"the array {name.decode(errors='replace')} is stored in another file")
            total += math.prod(node.shape or ()) * node.get_type().get_size()
    return total


def iterate_numbered_groups(group: h5py.Group, prefix: str) -> Iterator[tuple[str, h5py.Group]]:
    """Yields the members `prefix_0`, `prefix_1`, ... in numeric order; h5py's own order is lexicographic."""
    names = [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]
    return ((name, group[name]) for name in sorted(names, key=lambda name: int(name.rpartition("_")[2])))


def exclude_images(node: h5py.Group | h5py.Dataset) -> ColumnTree:
    if isinstance(node, h5py.Dataset):
        return node
    parts = {key: exclude_images(part) for key, part in node.items() if getattr(part, "ndim", 0) < IMAGE_DIMENSIONS}
    return {key: part for key, part in parts.items() if not isinstance(part, dict) or part}
