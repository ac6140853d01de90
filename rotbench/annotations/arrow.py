"""Fast parsing of long tables with Arrow's CSV reader."""

from collections.abc import Sequence

import numpy as np

from rotbench.annotations.records import Floats, TextColumn


def read_columns(
    text: str, separator: str, point: str, width: int, numbers: Sequence[int], texts: Sequence[Sequence[int]]
) -> tuple[Floats, list[TextColumn]] | None:
    """Parse a table, or return None if any line does not fit.

    The result has the columns `numbers` as one array, and one text column for each group of columns in
    `texts`.
    The cells of a group are joined by spaces. `point` is the decimal mark.
    """
    import pyarrow
    from pyarrow import compute, csv

    types = {str(i): pyarrow.float64() if i in numbers else pyarrow.string() for i in range(width)}
    try:
        table = csv.read_csv(
            pyarrow.BufferReader(text.encode()),
            csv.ReadOptions(column_names=list(types), use_threads=False),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, null_values=[], decimal_point=point),
        )
    except pyarrow.ArrowInvalid:
        return None
    names = []
    for group in texts:
        joined = compute.binary_join_element_wise(*(table[i] for i in group), " ")
        column = compute.utf8_trim_whitespace(joined).dictionary_encode().combine_chunks()
        names.append(TextColumn(column.dictionary.to_pylist(), np.asarray(column.indices, np.intp)))
    return np.stack([table[i].to_numpy() for i in numbers]).T, names
