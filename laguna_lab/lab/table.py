"""The lab's tables: plain lists of rows, which a notebook shows as a table."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas


class Table(list[dict[str, Any]]):
    """A list of dicts with the same keys."""

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self)

    def _repr_html_(self) -> str:
        # A token's spaces must show, and a notebook must not take its dollars for mathematics.
        style = {"index": False, "max_rows": 60, "float_format": "{:.4g}".format, "na_rep": ""}
        frame = self.to_pandas().drop(columns="runs", errors="ignore").map(_shown)
        return str(frame.to_html(classes="tex2jax_ignore mathjax_ignore", border=0, **style))


def _shown(cell: object) -> object:
    if isinstance(cell, list) and all(isinstance(each, float) for each in cell):
        return " to ".join(f"{each:.4g}" for each in cell)
    return cell.replace(" ", "␣") if isinstance(cell, str) and cell != cell.strip(" ") else cell
