"""Reads text cells as labels, merging those that are nearly alike."""

import numpy as np
import pyarrow.compute as pc

from actlab.data.limits import MAX_CLASSES
from actlab.data.table import DistinctCells, FileColumn, quoted


def read_labels(cells: DistinctCells) -> FileColumn:
    """Make a text column whose labels are in alphabetical order.

    Texts that differ only in case, spacing or a final full stop become one label, which takes
    the commonest of their spellings.
    """
    keys = pc.utf8_rtrim(pc.utf8_lower(cells.texts), ".")
    if len(keys) <= MAX_CLASSES:  # Beyond that the column is free text, and slow to search.
        keys = pc.replace_substring_regex(keys, r"\s+", " ")

    # Equal keys share a rank, so the rank is the index of a text's label. Null ranks last.
    label_of_text = pc.rank(keys, tiebreaker="dense").to_numpy().astype(np.int32) - 1
    text_count = len(keys) - keys.null_count
    # The texts by label, and within each label from the commonest to the rarest.
    order = np.lexsort((-cells.counts, label_of_text))[:text_count]
    starts_label = np.diff(label_of_text[order], prepend=-1) > 0
    labels = cells.texts.take(order[starts_label])
    label_of_text[label_of_text >= len(labels)] = -1  # the nulls

    column = FileColumn(cells.name, "text", label_of_text[cells.codes], labels)
    if len(labels) < text_count:
        merged = cells.texts.filter(pc.invert(pc.is_in(cells.texts, labels))).drop_null()
        if len(merged):
            column.notes.append(
                f"In '{cells.name}', labels that differ only in case, spacing or a final full stop "
                f"count as one, such as {quoted(merged[:3].to_pylist())}."
            )
    return column
