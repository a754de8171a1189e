"""Weight formats: each one's tile, rounding and product. table.py lists them."""
