"""A stand-in for cuDF: pandas, with the two methods that Ray Data converts batches through."""

import pandas
import pyarrow


class DataFrame(pandas.DataFrame):
    @property
    def _constructor(self):
        return DataFrame

    @classmethod
    def from_arrow(cls, table):
        return cls(table.to_pandas())

    def to_arrow(self, preserve_index=None):
        return pyarrow.Table.from_pandas(self, preserve_index=preserve_index)
