"""The Parquet tables: their columns, and reading and writing them."""
